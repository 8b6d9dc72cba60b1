"""verl's ranks on the nodes that Ray chooses."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from etude.config.settings import RunnerSettings
from etude.engines.interpreters import interpreter
from etude.engines.verl.job import Job, Rendezvous
from etude.engines.verl.ray_node import NodeActor
from etude.engines.verl.trainer import VerlTrainer
from etude.schema.errors import (
    EtudeError,
    Killed,
    NotEnoughHardware,
    Outage,
    ProcessFailed,
    TransientError,
)
from etude.utils.ray import (
    A_LITTLE,
    connected,
    gpus_by_node,
    nodes_with,
    pack,
    site_of,
    threads_for,
    unpack,
)

log = logging.getLogger(__name__)

_ROOM_SECONDS = 900
_LEAVE_SECONDS = 40


class RayRankGroup:
    def __init__(self, ray: Any, actors: list[Any], ranks_on_each: int) -> None:
        self._ray, self._actors, self._each = ray, actors, ranks_on_each
        self._is_busy = False

    def __len__(self) -> int:
        return len(self._actors) * self._each

    def start(self, job: Job) -> list[str]:
        """Gives verl's warnings."""
        count = len(self._actors)
        self._do("launch", [(job, pack(job.checkpoint))] * count)
        [(host, port)] = self._do("listen", [()])
        meetings = [(Rendezvous(host, port, at * self._each, len(self)),) for at in range(count)]
        return list(self._do("start", meetings)[0])

    def ask(self, command: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        shares = [arguments[at : at + self._each] for at in range(0, len(self), self._each)]
        answers = self._do("ask", [(command, share) for share in shares])
        return [answer for of_node in answers for answer in of_node]

    def save(self, checkpoint: Path) -> None:
        try:
            unpack(self._do("save", [()] * len(self._actors))[0], checkpoint)
        except self._ray.exceptions.ObjectLostError:
            self._is_busy = True
            raise self._lost() from None

    def dismiss(self) -> None:
        # Ranks that wait for a failed one would never answer. They end with their actor.
        if not self._is_busy:
            leaving = [actor.do.remote("leave") for actor in self._actors]
            self._ray.wait(leaving, num_returns=len(leaving), timeout=_LEAVE_SECONDS)

    def _do(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """On as many nodes as there are arguments. The first failure ends the wait."""
        self._is_busy = True
        asked = [a.do.remote(method, *own) for a, own in zip(self._actors, arguments, strict=False)]
        waiting, answers = asked, {}
        while waiting:
            [done], waiting = self._ray.wait(waiting)
            try:
                answers[done] = self._ray.get(done)
            except self._ray.exceptions.RayActorError:
                raise self._lost() from None
            except self._ray.exceptions.RayError as fault:
                raise ProcessFailed(f"a node of the trainer failed. {fault}") from None
            if isinstance(error := answers[done], EtudeError):
                raise self._lost() if self._has_lost_one(waiting) else error
        self._is_busy = False
        return [answers[one] for one in asked]

    def _has_lost_one(self, waiting: list[Any]) -> bool:
        """Ranks may notice that a node is gone before Ray does."""
        done, _ = self._ray.wait(waiting, num_returns=len(waiting), timeout=3)
        lost = self._ray.exceptions.RayActorError
        return any(isinstance(one.future().exception(), lost) for one in done)

    def _lost(self) -> TransientError:
        return Killed(
            "a node of the trainer was lost. The same command continues from the last save."
        )


@contextmanager
def open_verl_on_ray(job: Job, root: Path, runners: RunnerSettings) -> Iterator[VerlTrainer]:
    count = job.trainer.nnodes
    with connected(root) as ray, ExitStack() as stack:
        gpus = gpus_by_node(ray, job.model)
        each = job.trainer.devices or min(gpus, default=1)
        if (fit := sum(n >= each for n in gpus) if gpus else len(nodes_with(ray, "CPU"))) < count:
            kind = f" with {each} GPUs" * bool(gpus)
            raise NotEnoughHardware(
                f"trainer.nnodes is {count}, but the Ray cluster has {fit} nodes{kind}. Lower it "
                "or trainer.devices, or set RAY_ADDRESS to a larger cluster."
            )
        bundle = {"GPU": each} if gpus else A_LITTLE
        group = ray.util.placement_group([bundle] * count, strategy="STRICT_SPREAD")
        stack.callback(ray.util.remove_placement_group, group)
        if not group.wait(_ROOM_SECONDS):
            raise Outage("the Ray cluster had no room for the trainer. See `ray status`.")
        needs = {"num_gpus": each} if gpus else A_LITTLE
        node = ray.remote(num_cpus=0, **needs)(NodeActor)
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        arguments = site_of(root, runners), threads_for(ray, each)
        actors = [
            node.options(scheduling_strategy=strategy(group, at)).remote(*arguments)
            for at in range(count)
        ]
        stack.callback((nodes := RayRankGroup(ray, actors, each)).dismiss)
        log.info("Starting verl on %d nodes, with %d ranks on each.", count, each)
        python = str(interpreter("verl", job.trainer.python, root).absolute())
        on_a_node = {
            "model": job.model.model_copy(update={"device": "cuda" if gpus else "cpu"}),
            "trainer": job.trainer.model_copy(update={"devices": each, "python": python}),
        }
        for warning in nodes.start(job.model_copy(update=on_a_node)):
            log.warning("Warning: %s", warning)
        yield VerlTrainer(job, nodes)
