"""The shapes of OpenAI's chat API: requests, replies and errors."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from etude.schema.records import Call, Json

# Parameters that change no result, and the values at which the others change none.
_HARMLESS = {"model", "user", "metadata", "store", "service_tier", "parallel_tool_calls"}
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "stream": False,
    "logprobs": False,
    "stop": [],
    "tools": [],
    "tool_choice": "none",
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "response_format": {"type": "text"},
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "user", "assistant", "tool"]
    content: str


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: Annotated[list[Message], Field(min_length=1)]
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    seed: int | None = None


def parse_chat_request(body: bytes) -> ChatRequest:
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"])) or None
        message = f"{param or 'The body'}: {problem['msg']}."
        raise ApiError(400, "invalid_value", message, param) from None
    for name, value in (request.model_extra or {}).items():
        if name not in _HARMLESS and value not in (None, _NEUTRAL.get(name)):
            message = f"Etude's gateway does not support '{name}', and will not ignore it."
            raise ApiError(400, "unsupported_parameter", message, name)
    return request


def chat_reply(call: Call) -> Json:
    choice = {
        "index": 0,
        "message": call.response,
        "logprobs": None,
        "finish_reason": call.finish_reason,
    }
    return {
        "id": f"chatcmpl-{call.rollout_id}-{call.attempt}-{call.index}",
        "object": "chat.completion",
        "created": int(call.started_at),
        "model": call.model,
        "choices": [choice],
        "usage": {
            "prompt_tokens": len(call.prompt_ids),
            "completion_tokens": len(call.completion_ids),
            "total_tokens": len(call.prompt_ids) + len(call.completion_ids),
        },
    }
