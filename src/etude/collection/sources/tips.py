"""After a round of EMPO², has the policy write its tips, and makes the next memory."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from etude.algorithms import empo2
from etude.chat.tips import read_tip, request_for_tip, situation
from etude.config.plans import CollectPlan
from etude.engines.model import Model
from etude.schema.errors import Outage
from etude.schema.identity import derive_seed
from etude.schema.memory import Memory, Retrieval, Tip, read_memory, write_memory
from etude.schema.queries import Query
from etude.schema.records import Call, Rollout
from etude.schema.transcripts import Transcript
from etude.utils.http import ApiError
from etude.utils.loops import run_to_end
from etude.utils.progress import progress

log = logging.getLogger(__name__)

_TIP_TOKENS = 48


class TipGenerator:
    def __init__(self, plan: CollectPlan, checkpoint: Path, out: Path) -> None:
        assert plan.embedder
        self._settings, self._out = plan.algorithm, out
        retrieval = Retrieval(
            plan.embedder.path,
            str(plan.embedder.revision),
            plan.algorithm.min_similarity,
            plan.algorithm.tips_shown,
        )
        self._memory = replace(read_memory(checkpoint) or Memory(retrieval), retrieval=retrieval)

    @property
    def shown(self) -> Memory | None:
        """The memory, if this round is sampled with its tips."""
        mode = empo2.mode_of(self._memory.rounds + 1, self._settings)
        return None if mode == "without_tips" else self._memory

    def __call__(self, model: Model, transcripts: Iterable[Transcript]) -> None:
        endings, reached, advised = [], [], 0
        for transcript in transcripts:
            if transcript.rollout.reward is None:
                continue
            trained = [call for call in transcript.calls if call.trainable]
            reached += empo2.states_reached(trained)
            advised += any(call.tips for call in trained)
            if chats := [call for call in trained if call.is_chat]:
                endings.append((transcript.rollout, chats[-1]))
        tips = run_to_end(_write_all(model, endings)) if self._settings.tips_share else []
        memory = empo2.remember(self._memory, tips, reached, self._settings.memory_size)
        write_memory(self._out, memory)
        log.info(
            "%d rollouts were shown tips. %d tips were written, and the memory holds %d.",
            advised,
            len(tips),
            len(memory.tips),
        )


async def _write_all(model: Model, endings: list[tuple[Rollout, Call]]) -> list[Tip]:
    with progress("tips", len(endings), 0, len(endings)) as advance:

        async def write(rollout: Rollout, last: Call) -> Tip:
            assert rollout.reward is not None
            text = await _ask(model, last, rollout.reward, derive_seed(rollout.seed, "tip"))
            advance()
            return Tip(text, situation(last.messages), rollout.reward, rollout.rollout_id)

        tips = await asyncio.gather(*(write(*ending) for ending in endings))
    return [tip for tip in tips if tip.text]


async def _ask(model: Model, last: Call, reward: float, seed: int) -> str:
    """As the episode's next turn, which the sampler has cached; or, if that is too long, anew."""
    episode, request = [*last.messages, last.response], request_for_tip(reward)
    for messages in (
        [*episode, {"role": "user", "content": request}],
        [{"role": "user", "content": f"{situation(episode)}\n\n{request}"}],
    ):
        query = Query(messages, tools=last.tools or [], tool_choice="none", max_tokens=_TIP_TOKENS)
        try:
            reply = await model.begin(replace(query, tips=[]), seed, None).reply
            return read_tip(reply.speech.content)
        except ApiError as error:
            if error.status >= 500:
                raise Outage(f"the model could not write its tips. {error}") from None
    return ""
