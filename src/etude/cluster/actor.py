"""A runner as a Ray actor. It needs nothing of Ray, which starts it anew if it is lost."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass, field

from etude.config.references import standing_for
from etude.config.settings import RunnerSettings, TaskSettings
from etude.runner.loop import RunnerLoop
from etude.runner.spec import agent_hash, load_runner_spec
from etude.schema.errors import EtudeError, Mismatch
from etude.store.client import open_store
from etude.store.interface import POLL_SECONDS
from etude.utils.ray import Site


@dataclass(frozen=True)
class RunnerActorConfig:
    task: TaskSettings
    runners: RunnerSettings
    store: str
    queue: str
    site: Site
    agent_hash: str | None
    objects: dict[str, object]  # that were passed in Python
    token: str = field(repr=False)


class RunnerActor:
    def __init__(self) -> None:
        self._leave = threading.Event()

    def work(self, config: RunnerActorConfig) -> EtudeError | None:
        """Until it is told to leave. An error is returned, so that it arrives as itself."""
        root = config.site.enter()
        try:
            with ExitStack() as stack:
                stack.enter_context(standing_for(config.objects))
                if config.agent_hash not in (None, agent_hash(config.task, root)):
                    raise Mismatch(
                        "its agent is not the stage's. Install the same Etude on every node, and "
                        "see that .gitignore keeps back none of the agent's files or task.deps."
                    )
                spec = load_runner_spec(config.task, config.runners, root)
                stack.callback(spec.program.close)
                store = stack.enter_context(open_store(config.store, token=config.token))
                runner_loop = stack.enter_context(RunnerLoop(spec, store, config.queue))
                while not self._leave.wait(POLL_SECONDS):
                    runner_loop.check()
        except EtudeError as error:
            return error
        return None

    def leave(self) -> None:
        self._leave.set()
