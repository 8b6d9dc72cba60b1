"""The worker process of one verl rank. It ends when the stage hangs up."""

import os
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Client, Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from etude.schema.errors import OUT_OF_MEMORY, EtudeError, ProcessFailed
from etude.utils.worker_loop import serve


class _Handler:
    """Sets the rank up. Every other call goes to its learner."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._learner: Any = None
        self._listener: socket.socket | None = None

    def listen(self, host: str) -> Any:
        # Ours, since torch's store would listen on every address.
        self._listener = socket.create_server((host, 0))
        return self._listener.getsockname()[1]

    def start(self, job: str, meeting: Any) -> Any:
        import torch
        from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

        from etude.engines.verl.job import VerlJob

        device = None
        if torch.cuda.is_available():
            torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store: Any = FileStore(str(self._folder / "group"), size)
        if meeting:
            rank, size = meeting.first_rank + rank, meeting.ranks
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
            listening = self._listener.detach() if self._listener and not rank else None
            store = TCPStore(
                meeting.host, meeting.port, size, is_master=not rank, master_listen_fd=listening
            )
        backend = "cpu:gloo,cuda:nccl" if device else "gloo"
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
        from etude.engines.verl.learner import RankLearner

        self._learner = RankLearner(VerlJob.model_validate_json(job))
        return self._learner.warnings

    def __getattr__(self, method: str) -> Any:
        return getattr(self._learner, method)


def main(folder: Path) -> None:
    stage = Client(str(folder / "socket"))
    stage.send(int(os.environ["RANK"]))
    commands: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(stage, commands), daemon=True).start()
    serve(_Handler(folder), _explain, stage, commands.get)


def _listen(stage: Connection, commands: "SimpleQueue[Any]") -> None:
    try:
        while True:
            commands.put(stage.recv())
    finally:
        # At once, since the main thread may be waiting for a rank that is gone.
        os._exit(0)


def _explain(error: Exception) -> Exception:
    if isinstance(error, EtudeError):
        return error.reworded(str(error))
    text = f"{type(error).__name__}: {error}"
    if OUT_OF_MEMORY.search(text):
        return MemoryError(text.splitlines()[0])
    trace = "".join(traceback.format_exception(error, limit=-6))
    return ProcessFailed(f"verl failed:\n{trace}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
