"""One node's share of verl's ranks, as a Ray actor."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from etude.engines.hub import model_folder
from etude.engines.verl.job import Job, Rendezvous
from etude.engines.verl.trainer import launched
from etude.schema.errors import EtudeError
from etude.schema.files import remove
from etude.utils.ray import CheckpointRefs, Site, pack, unpack


class NodeActor:
    def __init__(self, site: Site, threads: int) -> None:
        self._site, self._root, self._stack = site, site.enter(threads), ExitStack()
        self._folder = Path(self._stack.enter_context(TemporaryDirectory(prefix="etude-")))

    def do(self, method: str, *arguments: Any) -> Any:
        """An error is returned, so that it arrives as itself."""
        try:
            return getattr(self, f"_{method}")(*arguments)
        except EtudeError as error:
            return error

    def _launch(self, job: Job, refs: CheckpointRefs) -> None:
        import ray

        own = {
            "base": model_folder(job.model, self._site.root_of(job.model)).resolve(),
            "checkpoint": unpack(refs, self._folder / "start"),
            "root": self._root,
        }
        self._job, self._host = job.model_copy(update=own), ray.util.get_node_ip_address()
        interfaces = psutil.net_if_addrs().items()
        name = next((n for n, all_ in interfaces if self._host in (a.address for a in all_)), None)
        self._ranks = self._stack.enter_context(launched(self._job, self._root, name))

    def _listen(self) -> tuple[str, int]:
        return self._host, self._ranks.ask("listen", [(self._host,)] * len(self._ranks))[0]

    def _start(self, meeting: Rendezvous) -> list[str]:
        warnings = self._ranks.start(self._job, meeting)
        # At once, since an actor that is killed cleans nothing up.
        remove(self._job.checkpoint)
        return warnings

    def _ask(self, command: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self._ranks.ask(command, arguments)

    def _save(self) -> CheckpointRefs:
        """Empty on all nodes but the first."""
        self._ranks.save(folder := self._folder / "saved")
        refs = pack(folder)
        remove(folder)
        return refs

    def _leave(self) -> None:
        self._stack.close()
