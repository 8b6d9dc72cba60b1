"""Stands in the model's place for an agent that knows the right reply, so that it is recorded."""

from collections.abc import Callable

from etude.config.components import EXPERT
from etude.engines.model import Ready
from etude.schema.queries import AssistantMessage, Query, Reply
from etude.utils.http import ApiError

DICTATION = "dictation"


class ExpertModel:
    name, weights_id = EXPERT, ""

    def begin(self, query: Query, seed: int, on_progress: Callable[[], object] | None) -> Ready:
        if not isinstance(text := query.others.get(DICTATION), str):
            message = (
                f"With `teacher: {EXPERT}` the agent gives each reply itself, as `{DICTATION}` in "
                "its request. This one did not."
            )
            raise ApiError(400, "invalid_value", message, DICTATION)
        return Ready(Reply(AssistantMessage(text), "stop", {}, 0, 0, [], [], []))

    async def close(self) -> None:
        pass
