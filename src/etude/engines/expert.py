"""The model behind `teacher: expert`, for an agent that knows the right reply itself."""

from etude.config.components import EXPERT
from etude.engines.model import OnProgress, ReadyReply
from etude.schema.messages import AssistantMessage
from etude.schema.queries import Query, Reply
from etude.utils.http import ApiError

DICTATION = "dictation"


class ExpertModel:
    """A model that replies with what the request dictates, so that the reply is recorded."""

    name, weights_id = EXPERT, ""

    def begin(self, query: Query, seed: int, on_progress: OnProgress) -> ReadyReply:
        if query.counts_only:
            return ReadyReply(Reply.of_count(0))
        if not isinstance(text := query.others.get(DICTATION), str):
            message = (
                f"With `teacher: {EXPERT}` the agent gives each reply itself, as `{DICTATION}` in "
                "its request. This one did not."
            )
            raise ApiError(400, "invalid_value", message, DICTATION)
        return ReadyReply(Reply(AssistantMessage(text), "stop", {}, 0, 0, [], [], []))

    async def close(self) -> None:
        pass
