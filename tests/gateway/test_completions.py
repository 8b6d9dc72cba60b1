"""/v1/completions, through the official client."""

import json

import openai
import pytest

from tests.support.calls import hermes
from tests.support.scripted import scripted

# The client marks the whole API of plain completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def complete(attempt, prompt, **options):
    return attempt.client.completions.create(model="policy", prompt=prompt, **options)


def test_text_goes_past_the_template_and_the_reply_is_not_parsed(site):
    text = f" <think>Hm.</think> {hermes()}"
    attempt = site.attempt(model := scripted(text, template="smollm3"))
    assert complete(attempt, "Once upon").choices[0].text == text
    [call] = attempt.calls
    assert (call.prompt_ids, call.trainable) == (model.chat.tokenizer.encode("Once upon"), True)
    assert call.messages == [{"role": "prompt", "content": "Once upon"}]


def test_a_batch_of_ids_gives_n_choices_for_each_prompt_in_order(site, tiny):
    attempt = site.attempt(tiny)
    options = {"n": 2, "logprobs": 1, "extra_body": {"return_token_ids": True}}
    reply, calls = complete(attempt, [[2, 3], [4, 5, 6]], **options), attempt.calls
    assert [call.prompt_ids for call in calls] == [[2, 3], [2, 3], [4, 5, 6], [4, 5, 6]]
    assert [(c.token_ids, c.logprobs.token_logprobs) for c in reply.choices] == [
        (call.completion_ids, call.logprobs) for call in calls
    ]
    assert reply.usage.prompt_tokens == 5


@pytest.mark.parametrize("template", ["smollm2", "sentencepiece"])
def test_a_stream_gives_the_same_text_and_record_as_a_plain_call(site, template):
    plain = site.attempt(scripted(" a time 🦉, there was", template=template))
    streamed = plain.another()
    whole = complete(plain, "Once upon", stop=",")
    # Read raw: the client's type lacks the null finish_reason of an unfinished chunk.
    body = {"prompt": "Once upon", "stop": ",", "stream_options": {"include_usage": True}}
    events = streamed.post("completions", json=body | {"stream": True}).text.split("\n\n")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events[:-2]]
    assert "".join(c["choices"][0]["text"] for c in chunks) == whole.choices[0].text == " a time 🦉"
    assert (chunks[-1]["choices"][0]["finish_reason"], events[-2]) == ("stop", "data: [DONE]")
    assert (last["usage"], streamed.records) == (whole.usage.to_dict(), plain.records)


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        ([], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([[2], [10**6]], {}, "prompt"),
        ("a", {"echo": True}, "echo"),
        ("a", {"suffix": "b"}, "suffix"),
        (["a", "b"], {"n": 65}, "n"),
    ],
    ids=str,
)
def test_a_bad_request_is_refused_and_harms_no_later_one(site, tiny, prompt, options, param):
    attempt = site.attempt(tiny)
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(attempt, prompt, **options)
    complete(attempt, "hello")
    assert (refusal.value.param, len(attempt.calls)) == (param, 1)
