"""One rank. It does what the stage asks, and ends when the stage hangs up."""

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


def main(folder: Path) -> None:
    stage = Client(str(folder / "door"))
    stage.send(int(os.environ["RANK"]))
    commands: SimpleQueue[tuple[str, tuple[Any, ...]]] = SimpleQueue()
    threading.Thread(target=_listen, args=(stage, commands), daemon=True).start()
    learner = door = None
    while True:
        command, arguments = commands.get()
        try:
            if command == "listen":
                # Ours, since torch's store would listen on every address.
                door = socket.create_server((arguments[0], 0))
                stage.send(("done", door.getsockname()[1]))
            elif command == "start":
                learner = _start(folder, door, *arguments)
                stage.send(("done", learner.warnings))
            else:
                stage.send(("done", getattr(learner, command)(*arguments)))
        except Exception as error:
            stage.send(_report(error))


def _listen(stage: Connection, commands: "SimpleQueue[Any]") -> None:
    try:
        while True:
            commands.put(stage.recv())
    finally:
        # At once, since the main thread may be waiting for a rank that is gone.
        os._exit(0)


def _start(folder: Path, door: socket.socket | None, job: str, meeting: Any) -> Any:
    import torch
    from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

    from etude.engines.verl.job import Job

    device = None
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store: Any = FileStore(str(folder / "group"), size)
    if meeting:
        rank, size = meeting.first_rank + rank, meeting.ranks
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
        listening = door.detach() if door and not rank else None
        store = TCPStore(
            meeting.host, meeting.port, size, is_master=not rank, master_listen_fd=listening
        )
    backend = "cpu:gloo,cuda:nccl" if device else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    from etude.engines.verl.learner import Learner

    return Learner(Job.model_validate_json(job))


def _report(error: Exception) -> tuple[str, str]:
    if isinstance(error, EtudeError):
        return error.code, str(error)
    text = f"{type(error).__name__}: {error}"
    if OUT_OF_MEMORY.search(text):
        return "memory", text.splitlines()[0]
    trace = "".join(traceback.format_exception(error, limit=-6))
    return ProcessFailed.code, f"verl failed:\n{trace}"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
