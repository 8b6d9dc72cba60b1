"""POST /v1/feedback."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from etude.schema.queries import tool_call
from etude.traffic import erasure
from etude.traffic.log import TrafficLog
from tests.support.scripted import Pause, scripted

CALL = tool_call("1", "weather", '{"city": "Zürich"}')
AS_OBJECT = CALL | {"function": {"name": "weather", "arguments": {"city": "Zürich"}}}


def test_each_form_of_feedback_is_kept_as_a_score_and_a_message(serve):
    server = serve()
    receipt = server.chat().id
    forms = [
        ({"score": True, "correction": "", "comment": None}, 1.0, None),
        ({"score": 0.25, "correction": "Hello"}, 0.25, {"content": "Hello"}),
        ({"correction": {"role": "admin"}}, None, {"content": '{"role": "admin"}'}),
        ({"correction": []}, None, {"content": "[]"}),
        ({"correction": {"role": "assistant", "content": "Yo"}}, None, {"content": "Yo"}),
        (
            {"correction": {"tool_calls": [AS_OBJECT]}},
            None,
            {"content": None, "tool_calls": [CALL]},
        ),
    ]
    for body, score, message in forms:
        assert server.rate(id=receipt, **body).status_code == 200
        said = server.feedback[-1]
        assert (said.receipt, said.score) == (receipt, score)
        assert said.correction == (message and {"role": "assistant"} | message)


def test_bad_feedback_names_its_field_and_adds_nothing(serve):
    server = serve()
    own = {"id": server.chat().id}
    for body, status, param in [
        ({"id": "chatcmpl-unknown", "score": 1}, 404, "id"),
        ({"score": 1}, 400, "id"),
        (own | {"session": "s", "score": 1}, 400, "id"),
        ({"session": ["s"], "score": 1}, 400, "session"),
        (own, 400, "score"),
        *((own | {"score": score}, 400, "score") for score in (5, -1, "1", 10**400)),
        (own | {"scores": 1}, 400, "scores"),
        (own | {"comment": 3}, 400, "comment"),
        (own | {"correction": 3}, 400, "correction"),
        (own | {"correction": {"role": "assistant", "tool_calls": [{}]}}, 400, "correction"),
        (own | {"correction": {"role": "assistant", "content": None}}, 400, "correction"),
        (own | {"comment": "x" * 2**20}, 413, None),
    ]:
        response = server.rate(**body)
        assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    for raw in (b"", b"[]", b'{"session": "s", "score": NaN}'):
        assert server.http.post("/v1/feedback", content=raw).status_code == 400
    assert server.feedback == []


def test_a_sessions_feedback_may_come_before_its_calls(serve):
    server = serve()
    assert server.rate(session=" s1 ", comment="good").is_success
    server.chat(headers={"X-Etude-Session": "s1"})
    assert server.feedback[0].session == server.calls[0].session


def test_two_servers_on_a_project_take_a_retry_once(serve):
    servers = serve(), serve()
    receipt = servers[0].chat().id
    with ThreadPoolExecutor(8) as pool:
        answers = [*pool.map(lambda s: s.rate("k", id=receipt, score=1), servers * 8)]
    assert {(a.status_code, a.text) for a in answers} == {(200, answers[0].text)}
    assert servers[1].rate("k", id=receipt, score=0).status_code == 409
    assert len(servers[1].feedback) == 1
    for server in servers:
        assert server.rate(id=receipt, score=1).json() != answers[0].json()
    assert len(servers[1].feedback) == 3


@pytest.mark.parametrize(("token", "status"), [("the-token", 401), (None, 403)])
def test_feedback_and_metrics_are_guarded_as_the_other_routes(serve, token, status):
    server, page = serve(token=token), {"authorization": "", "origin": "http://page.example"}
    body = {"session": "s", "score": 1}
    assert server.http.post("/v1/feedback", json=body, headers=page).status_code == status
    assert server.http.get("/metrics", headers=page).status_code == status
    assert server.feedback == []


def test_feedback_on_a_reply_that_is_not_in_the_log_yet_goes_with_its_user(serve):
    server = serve(scripted(["Once upon ", pause := Pause()]))
    with server.chat(stream=True, user="ann") as stream, TrafficLog(server.folder) as log:
        assert server.rate(id=next(stream).id, comment="ann's view").status_code == 200
        [said] = server.feedback
        assert erasure.knows(log, "ann") and erasure.erase(log, "ann") == (0, 1)
        # As another server's upload would bring it back.
        assert log.add_feedback([said], may_be_early=True) == 0
        pause.over.set()
        list(stream)
    assert (server.calls, server.feedback) == ([], [])


def test_a_name_is_the_same_however_its_accents_are_sent(serve):
    server, whole, apart = serve(), "Zo\xeb", "Zoe\u0308"
    server.chat(user=apart)
    server.chat(user=whole)
    for name in (whole.encode(), apart.encode(), whole.encode("latin-1")):
        body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
        who = {"X-Etude-User": name, "X-Etude-Session": name}
        assert server.http.post("/v1/chat/completions", json=body, headers=who).is_success
    assert server.rate(session=apart, score=1).is_success
    with TrafficLog(server.folder) as log:
        assert erasure.erase(log, f"{apart} ") == (5, 1)
