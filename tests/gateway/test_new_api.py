"""Another HTTP API costs a request, a writer and one entry."""

from fastapi.responses import JSONResponse

from etude.gateway import routes
from etude.gateway.apis.base import ApiRequest, ReplyWriter, event
from etude.schema.messages import Message
from tests.support.scripted import scripted


class AskRequest(ApiRequest):
    question: str

    def queries(self):
        return [self._query({}, messages=[Message.of("user", self.question)])]

    def writer(self, model):
        return AskWriter(self, "ask-", model)

    @staticmethod
    def error_response(error):
        return JSONResponse({"oops": error.code}, error.status)


class AskWriter(ReplyWriter):
    def whole(self, replies):
        return {"answer": replies[0].message.content}

    def more(self, choice, new):
        yield event({"more": new.content})

    def end(self, replies):
        yield event({"end": replies[0].finish_reason})


def test_a_new_api_is_answered_recorded_and_refused_in_its_own_shape(site, monkeypatch):
    monkeypatch.setitem(routes.APIS, "ask", AskRequest)
    attempt = site.attempt(scripted("Hi"))
    assert attempt.post("ask", json={"question": "Who?"}).json() == {"answer": "Hi"}
    streamed = attempt.post("ask", json={"question": "Who?", "stream": True})
    assert streamed.text == event({"more": "Hi"}) + event({"end": "stop"})
    asked = [{"role": "user", "content": "Who?"}]
    assert [(call.messages, call.trainable) for call in attempt.calls] == [(asked, True)] * 2
    for body, code in [
        ({}, "invalid_value"),
        ({"question": "a " * 3000}, "context_length_exceeded"),
    ]:
        assert attempt.post("ask", json=body).json() == {"oops": code}
