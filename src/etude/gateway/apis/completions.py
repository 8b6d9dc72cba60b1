"""/v1/completions: text or token ids that go to the model as they are."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any, ClassVar

from pydantic import Field, StrictInt

from etude.chat.messages import Many
from etude.gateway.apis import base
from etude.schema.queries import AssistantMessage, Query, Reply
from etude.schema.records import Json
from etude.utils.http import ApiError


class CompletionRequest(base.ApiRequest):
    neutral: ClassVar[Json] = {"echo": False, "best_of": 1, "suffix": ""}

    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    n: Annotated[int, Field(ge=1)] = 1
    max_tokens: base.Tokens | None = None
    logprobs: base.Alternatives | None = None

    def queries(self) -> list[Query]:
        is_batch = isinstance(self.prompt, list) and any(
            type(p) is not int for p in self.prompt[:1]
        )
        prompts: Any = self.prompt if is_batch else [self.prompt]
        if len(prompts) * self.n > base.MAX_CHOICES:
            message = f"A request may ask for at most {base.MAX_CHOICES} choices in all."
            raise ApiError(400, "invalid_value", message, "n")
        query = self._query(self.extras, max_tokens=self.max_tokens, top_logprobs=self.logprobs)
        return [replace(query, prompt=prompt) for prompt in prompts for _ in range(self.n)]

    def writer(self, model: str) -> base.Writer:
        return _Writer(self, model)


class _Writer(base.Writer):
    def __init__(self, request: CompletionRequest, model: str) -> None:
        super().__init__("cmpl-", model)
        self._request = request

    def whole(self, replies: list[Reply]) -> Json:
        choices = [
            self._ending(at, reply, reply.speech.content) for at, reply in enumerate(replies)
        ]
        usage = base.usage(replies, self._request.n)
        return {**self._head(choices, usage=usage), **replies[0].extras.get("response", {})}

    def more(self, choice: int, new: AssistantMessage) -> Iterator[str]:
        yield base.event(
            self._head([{"index": choice, "text": new.content, "finish_reason": None}])
        )

    def end(self, replies: list[Reply]) -> Iterator[str]:
        for choice, reply in enumerate(replies):
            ending = self._head([self._ending(choice, reply, "")])
            yield base.event(ending | reply.extras.get("response", {}))
        if self._request.stream_options.include_usage:
            yield base.event(self._head([], usage=base.usage(replies, self._request.n)))
        yield "data: [DONE]\n\n"

    def _head(self, choices: list[Json], **others: object) -> Json:
        head = {"id": self.id, "object": "text_completion", "created": self.created}
        return {**head, "model": self.model, "choices": choices, **others}

    def _ending(self, index: int, reply: Reply, text: str) -> Json:
        ids = {"prompt_token_ids": reply.prompt_ids, "token_ids": reply.completion_ids}
        return {
            "index": index,
            "text": text,
            "logprobs": None if reply.token_details is None else _columns(reply.token_details),
            "finish_reason": reply.finish_reason,
            **(ids if self._request.return_token_ids else {}),
            **reply.extras.get("choice", {}),
        }


def _columns(details: list[Json]) -> Json:
    tokens = [detail["token"] for detail in details]
    return {
        "tokens": tokens,
        "token_logprobs": [detail["logprob"] for detail in details],
        "top_logprobs": [
            {other["token"]: other["logprob"] for other in [*detail["top_logprobs"], detail]}
            for detail in details
        ],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }
