"""A runner as a Ray actor. It needs nothing of Ray, which starts it anew if it is lost."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass, field

from etude.cluster.connection import Site
from etude.config.references import standing_for
from etude.config.settings import RunnerSettings, TaskSettings
from etude.runner.loop import Shift
from etude.runner.spec import agent_hash, load_crew
from etude.schema.errors import EtudeError, Mismatch
from etude.store.client import open_store
from etude.store.interface import POLL_SECONDS


@dataclass(frozen=True)
class Orders:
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

    def work(self, orders: Orders) -> EtudeError | None:
        """Until it is told to leave. An error is returned, so that it arrives as itself."""
        root = orders.site.enter()
        try:
            with ExitStack() as stack:
                stack.enter_context(standing_for(orders.objects))
                if orders.agent_hash not in (None, agent_hash(orders.task, root)):
                    raise Mismatch(
                        "its agent is not the stage's. Install the same Etude on every node, and "
                        "see that .gitignore keeps back none of the agent's files or task.deps."
                    )
                crew = load_crew(orders.task, orders.runners, root)
                stack.callback(crew.program.close)
                store = stack.enter_context(open_store(orders.store, token=orders.token))
                shift = stack.enter_context(Shift(crew, store, orders.queue))
                while not self._leave.wait(POLL_SECONDS):
                    shift.check()
        except EtudeError as error:
            return error
        return None

    def leave(self) -> None:
        self._leave.set()
