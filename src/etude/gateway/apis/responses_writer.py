"""The output items and stream events of /v1/responses."""

import itertools
from collections.abc import Iterator

from etude.gateway.apis import base
from etude.schema.queries import AssistantMessage, Reply, merged
from etude.schema.records import Json
from etude.utils.http import ApiError

_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}

_CUT_BY = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponseWriter(base.Writer):
    def __init__(self, model: str, echoed: Json) -> None:
        super().__init__("resp_", model)
        self._echoed = echoed
        self._numbers = itertools.count()
        self._opened: list[str] = []  # the kinds of the text items that the stream has begun
        self._closed = 0
        self._reasoning = ""

    def whole(self, replies: list[Reply]) -> Json:
        [reply] = replies
        cut_by = _CUT_BY.get(reply.finish_reason)
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        response = self._response(
            "incomplete" if cut_by else "completed",
            output=self._items(reply),
            usage=usage,
            incomplete_details={"reason": cut_by} if cut_by else None,
        )
        return merged(reply.extras.get("response", {}), response)

    def begin(self) -> Iterator[str]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def more(self, choice: int, new: AssistantMessage) -> Iterator[str]:
        self._reasoning += new.reasoning
        for kind, text in (("reasoning", new.reasoning), ("message", new.content)):
            if text:
                yield from self._open(kind)
                place = self._place(self._text_item(kind, ""), self._opened.index(kind))
                yield self._event(f"{_PART_TYPES[kind]}.delta", **place, delta=text, logprobs=[])

    def end(self, replies: list[Reply]) -> Iterator[str]:
        response = self.whole(replies)
        for index, item in enumerate(response["output"]):
            if item["type"] == "function_call":
                yield from self._call_events(item, index)
            else:
                yield from self._open(item["type"])
                yield from self._close(item, index)
        yield self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> Iterator[str]:
        problem = {"code": "server_error", "message": str(error)}
        yield self._event("failed", response=self._response("failed", error=problem))

    def _open(self, kind: str) -> Iterator[str]:
        if kind in self._opened:
            return
        if self._opened:
            yield from self._close(self._text_item("reasoning", self._reasoning), 0)
        item, index = self._text_item(kind, ""), len(self._opened)
        self._opened.append(kind)
        begun = item | {"status": "in_progress", "content": []}
        yield self._event("output_item.added", output_index=index, item=begun)
        yield self._event("content_part.added", **self._place(item, index), part=item["content"][0])

    def _close(self, item: Json, index: int) -> Iterator[str]:
        if index < self._closed:
            return
        self._closed += 1
        place, [part] = self._place(item, index), item["content"]
        logprobs = part.get("logprobs", [])
        yield self._event(f"{part['type']}.done", **place, text=part["text"], logprobs=logprobs)
        yield self._event("content_part.done", **place, part=part)
        yield self._event("output_item.done", output_index=index, item=item)

    def _call_events(self, item: Json, index: int) -> Iterator[str]:
        place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
        begun = item | {"status": "in_progress", "arguments": ""}
        yield self._event("output_item.added", output_index=index, item=begun)
        yield self._event("function_call_arguments.delta", **place, delta=arguments)
        yield self._event(
            "function_call_arguments.done", **place, arguments=arguments, name=item["name"]
        )
        yield self._event("output_item.done", output_index=index, item=item)

    def _items(self, reply: Reply) -> list[Json]:
        speech = reply.speech
        items = [self._text_item("reasoning", speech.reasoning)] if speech.reasoning else []
        extras = {name: value for name, value in reply.extras.get("message", {}).items() if value}
        # A client sends the items back, and with them what the endpoint needs to see again.
        if speech.content or extras or not speech.tool_calls:
            item = self._text_item("message", speech.content, reply.token_details)
            items.append(merged(extras, item))
        return items + list(map(_call_item, reply.tool_calls))

    def _text_item(self, kind: str, text: str, logprobs: list[Json] | None = None) -> Json:
        part: Json = {"type": _PART_TYPES[kind], "text": text}
        item = {"type": kind, "status": "completed", "content": [part]}
        if kind == "reasoning":
            return item | {"id": self.id.replace("resp", "rs"), "summary": []}
        part |= {"annotations": [], "logprobs": logprobs or []}
        return item | {"id": self.id.replace("resp", "msg"), "role": "assistant"}

    def _place(self, item: Json, index: int) -> Json:
        return {"item_id": item["id"], "output_index": index, "content_index": 0}

    def _response(self, status: str, **others: object) -> Json:
        head = {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
        }
        return {**head, "status": status, "output": [], "error": None, **self._echoed, **others}

    def _event(self, name: str, /, **fields: object) -> str:
        data = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{name}\n{base.event(data)}"


def _call_item(call: Json) -> Json:
    function = call["function"]
    own = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"]}
    own |= {"status": "completed", **{name: function[name] for name in ("name", "arguments")}}
    unknown = {name: value for name, value in function.items() if name not in own}
    extras = {name: value for name, value in call.items() if name != "function"}
    return merged(extras | ({"function": unknown} if unknown else {}), own)
