"""verl's ranks on the nodes that Ray chooses."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from etude.config.settings import RunnerSettings
from etude.engines.hub import model_folder
from etude.engines.machine import interpreter
from etude.engines.verl.job import Rendezvous, VerlJob
from etude.engines.verl.ranks import started
from etude.engines.verl.trainer import VerlTrainer
from etude.schema.errors import EtudeError, Killed, NotEnoughHardware, Outage, ProcessFailed
from etude.schema.files import remove
from etude.utils import ray as ray_utils

log = logging.getLogger(__name__)

_ROOM_SECONDS = 900
_LEAVE_SECONDS = 40
_LOST = "a node of the trainer was lost. The same command continues from the last save."


class NodeActor:
    """One node's share of verl's ranks, as a Ray actor."""

    def __init__(self, site: ray_utils.ProjectLocation, threads: int) -> None:
        self._site, self._root, self._stack = site, site.enter(threads), ExitStack()
        self._folder = Path(self._stack.enter_context(TemporaryDirectory(prefix="etude-")))

    def do(self, method: str, *arguments: Any) -> Any:
        """Calls a method. An error is returned, so that it arrives as itself."""
        try:
            return getattr(self, f"_{method}")(*arguments)
        except EtudeError as error:
            return error

    def _launch(self, job: VerlJob, refs: ray_utils.CheckpointRefs) -> None:
        import ray

        own = {
            "base": model_folder(job.model, self._site.root_of(job.model)).resolve(),
            "checkpoint": ray_utils.unpack(refs, self._folder / "start"),
            "root": self._root,
        }
        self._job, self._host = job.model_copy(update=own), ray.util.get_node_ip_address()
        interfaces = psutil.net_if_addrs().items()
        name = next((n for n, all_ in interfaces if self._host in (a.address for a in all_)), None)
        self._ranks = self._stack.enter_context(started(self._job, self._root, name))

    def _listen(self) -> tuple[str, int]:
        return self._host, self._ranks.ask("listen", [(self._host,)] * len(self._ranks))[0]

    def _start(self, meeting: Rendezvous) -> list[str]:
        warnings = self._ranks.start(self._job, meeting)
        # At once, since an actor that is killed cleans nothing up.
        remove(self._job.checkpoint)
        return warnings

    def _ask(self, command: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self._ranks.ask(command, arguments)

    def _save(self, with_optimizer: bool) -> ray_utils.CheckpointRefs:
        """The checkpoint's files, which only the first node has."""
        self._ranks.save(folder := self._folder / "saved", with_optimizer)
        refs = ray_utils.pack(folder)
        remove(folder)
        return refs

    def _leave(self) -> None:
        self._stack.close()


class RayRankGroup:
    """verl's ranks on several nodes."""

    def __init__(self, ray: Any, actors: list[Any], ranks_on_each: int) -> None:
        self._ray, self._actors, self._each = ray, actors, ranks_on_each
        self._is_busy = False

    def __len__(self) -> int:
        return len(self._actors) * self._each

    def start(self, job: VerlJob) -> list[str]:
        """Starts the ranks, and gives verl's warnings."""
        count = len(self._actors)
        self._do("launch", [(job, ray_utils.pack(job.checkpoint))] * count)
        [(host, port)] = self._do("listen", [()])
        meetings = [(Rendezvous(host, port, at * self._each, len(self)),) for at in range(count)]
        return list(self._do("start", meetings)[0])

    def ask(self, command: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        shares = [arguments[at : at + self._each] for at in range(0, len(self), self._each)]
        answers = self._do("ask", [(command, share) for share in shares])
        return [answer for of_node in answers for answer in of_node]

    def save(self, checkpoint: Path, with_optimizer: bool) -> None:
        try:
            refs = self._do("save", [(with_optimizer,)] * len(self._actors))[0]
            ray_utils.unpack(refs, checkpoint)
        except self._ray.exceptions.ObjectLostError:
            self._is_busy = True
            raise Killed(_LOST) from None

    def dismiss(self) -> None:
        # Ranks that wait for a failed one would never answer. They end with their actor.
        if not self._is_busy:
            leaving = [actor.do.remote("leave") for actor in self._actors]
            self._ray.wait(leaving, num_returns=len(leaving), timeout=_LEAVE_SECONDS)

    def _do(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls as many nodes as there are arguments. The first failure ends the wait."""
        self._is_busy = True
        asked = [a.do.remote(method, *own) for a, own in zip(self._actors, arguments, strict=False)]
        waiting, answers = asked, {}
        while waiting:
            [done], waiting = self._ray.wait(waiting)
            try:
                answers[done] = self._ray.get(done)
            except self._ray.exceptions.RayActorError:
                raise Killed(_LOST) from None
            except self._ray.exceptions.RayError as fault:
                raise ProcessFailed(f"a node of the trainer failed. {fault}") from None
            if isinstance(error := answers[done], EtudeError):
                raise Killed(_LOST) if self._has_lost_one(waiting) else error
        self._is_busy = False
        return [answers[one] for one in asked]

    def _has_lost_one(self, waiting: list[Any]) -> bool:
        # Ranks may notice that a node is gone before Ray does.
        done, _ = self._ray.wait(waiting, num_returns=len(waiting), timeout=3)
        lost = self._ray.exceptions.RayActorError
        return any(isinstance(one.future().exception(), lost) for one in done)


@contextmanager
def open_verl_on_ray(job: VerlJob, root: Path, runners: RunnerSettings) -> Iterator[VerlTrainer]:
    count = job.trainer.nnodes
    with ray_utils.connected(root) as ray, ExitStack() as stack:
        gpus = ray_utils.gpus_by_node(ray, job.model)
        each = job.trainer.devices or min(gpus, default=1)
        fit = sum(n >= each for n in gpus) if gpus else len(ray_utils.nodes_with(ray, "CPU"))
        if fit < count:
            kind = f" with {each} GPUs" * bool(gpus)
            raise NotEnoughHardware(
                f"trainer.nnodes is {count}, but the Ray cluster has {fit} nodes{kind}. Lower it "
                "or trainer.devices, or set RAY_ADDRESS to a larger cluster."
            )
        bundle = {"GPU": each} if gpus else ray_utils.A_LITTLE
        group = ray.util.placement_group([bundle] * count, strategy="STRICT_SPREAD")
        stack.callback(ray.util.remove_placement_group, group)
        if not group.wait(_ROOM_SECONDS):
            raise Outage("the Ray cluster had no room for the trainer. See `ray status`.")
        needs = {"num_gpus": each} if gpus else ray_utils.A_LITTLE
        node = ray.remote(num_cpus=0, **needs)(NodeActor)
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        site, threads = ray_utils.locate_project(root, runners), ray_utils.threads_for(ray, each)
        placed = [node.options(scheduling_strategy=strategy(group, at)) for at in range(count)]
        actors = [one.remote(site, threads) for one in placed]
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
