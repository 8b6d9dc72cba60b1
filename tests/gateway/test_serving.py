"""The routes that serve a version and record nothing."""

import openai
import pytest

from tests.support.calls import HELLO, TOOLS, hermes, used
from tests.support.scripted import scripted


def test_a_token_guards_everything_but_health(site):
    url = site.serve(scripted("Hi"), "the-token")
    right, wrong = site.client(url, "the-token"), site.client(url, "wrong")
    assert [card.id for card in right.models.list()] == ["policy"]
    assert right.responses.create(model="any", input="hello").output_text == "Hi"
    with pytest.raises(openai.AuthenticationError):
        wrong.models.list()
    with pytest.raises(openai.AuthenticationError):
        wrong.responses.create(model="any", input="hello")
    assert site.http.get(url.removesuffix("v1") + "health").json() == {"status": "ok"}


def test_only_a_seed_repeats_the_choices(site, tiny):
    client = site.client(site.serve(tiny))

    def said(**options):
        reply = client.chat.completions.create(model="m", messages=HELLO, n=8, **options)
        return [choice.message.content for choice in reply.choices]

    assert said(seed=1) == said(seed=1) != said(seed=2)
    assert said() != said()
    assert len(set(said(seed=1))) > 1


def test_calls_have_distinct_ids_under_one_seed(site):
    client = site.client(site.serve(scripted(f"{hermes()}\n{hermes()}")))
    replies = [
        client.chat.completions.create(model="m", messages=messages, tools=TOOLS, seed=1)
        for messages in (HELLO, [*HELLO, *used("Oslo")])
    ]
    assert len({call.id for r in replies for call in r.choices[0].message.tool_calls}) == 4


def test_a_web_page_is_answered_only_with_a_token(site):
    page = {"origin": "http://page.example", "authorization": "Bearer the-token"}
    for token, status in ((None, 403), ("the-token", 200)):
        url = site.serve(scripted("Hi"), token)
        posted = site.http.post(f"{url}/responses", json={"input": "hello"}, headers=page)
        rebound = {"host": "page.example", "authorization": page["authorization"]}
        read = site.http.get(f"{url}/resources", headers=rebound)
        assert (posted.status_code, read.status_code) == (status, status)
