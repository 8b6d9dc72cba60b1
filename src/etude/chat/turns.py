"""A written reply to the ids that a model would have sampled to say it, for any chat template."""

from collections.abc import Set
from dataclasses import replace
from os.path import commonprefix

from etude.chat.renderer import END_THINK, THINK, Refused, Renderer, parsed_arguments
from etude.schema.queries import Query
from etude.schema.records import Json
from etude.schema.sampling import ChatFormat


class TurnWriter:
    """A turn's prompt is the one that the gateway would give it, so training matches use."""

    def __init__(
        self,
        chat: ChatFormat,
        renderer: Renderer,
        thinking: bool | None,
        end_id: int,
        stop_ids: Set[int],
    ) -> None:
        self._chat, self._renderer, self._thinking = chat, renderer, thinking
        self._end_id, self._stop_ids = end_id, stop_ids

    def ids(
        self, messages: list[Json], tools: list[Json], reply: Json, *, is_whole: bool = True
    ) -> tuple[list[int], list[int]]:
        """The prompt's and the reply's. Only a whole reply gets an end token."""
        query = Query(messages, tools=tools)
        prompt = self._renderer.prompt(query, self._thinking)
        prompt_ids = self._chat.encode(prompt.text)
        try:
            with_reply = replace(query, messages=[*messages, reply])
            after = self._renderer.prompt(with_reply, self._thinking).text
        except Refused:
            after = ""
        shared = len(commonprefix([prompt.text, after]))  # noqa: RUF071 (they are no paths)
        said = self._following(prompt.text[:shared], after[shared:])
        ends = [at for at, token in enumerate(said) if token in self._stop_ids]
        end = said[ends[0]] if ends else self._end_id
        # Some templates write a past turn otherwise than they open a new one, or never end it.
        if shared < len(prompt.text) or not ends:
            text = self._chat.as_text(self._as_said(reply, prompt.opening))
            said = self._following(prompt.text, text)
        else:
            said = said[: ends[0]]
        return prompt_ids, said + [end] * is_whole

    def _following(self, before: str, text: str) -> list[int]:
        """Alone, some tokenizers would start the text with a space."""
        head, both = self._chat.encode(before), self._chat.encode(before + text)
        return both[len(head) :] if both[: len(head)] == head else self._chat.encode(text)

    def _as_said(self, reply: Json, opening: str) -> str:
        functions = [call["function"] for call in reply.get("tool_calls", [])]
        uses = [
            (function["name"], parsed_arguments(function["arguments"])) for function in functions
        ]
        text = "\n".join(filter(None, [reply["content"], self._renderer.tool_format.write(uses)]))
        reasoning = reply.get("reasoning_content", "") if self._renderer.reasons else ""
        if opening:
            return f"{reasoning}\n{END_THINK}\n\n{text}"
        return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}" if reasoning else text
