"""`etude runner`: runs the agent on a store's rollouts."""

import logging
from contextlib import closing
from pathlib import Path

from etude.config import environment
from etude.config.compose import compose
from etude.config.settings import RunnerSettings, TaskSettings
from etude.runner.api import poll
from etude.runner.spec import agent_hash, load_runner_spec
from etude.schema.errors import Conflict, InvalidValue
from etude.schema.text import printable
from etude.store.client import open_store
from etude.utils.processes import until_stopped

log = logging.getLogger(__name__)


def run(
    store: str | None,
    agent: str | None,
    command: str | None,
    judge: str | None,
    queue: str | None,
    idle_seconds: float | None,
    **limits: int | None,
) -> None:
    root, code_hash = Path(), None
    if agent or command:
        task, runners = TaskSettings(agent=agent, command=command, judge=judge), RunnerSettings()
    elif judge:
        raise Conflict("--judge goes with --agent or --command. Or set task.judge.")
    else:
        settings = compose(root).settings
        task, runners = settings.task.in_rollouts, settings.runners
        code_hash = agent_hash(task, root)
    runners = runners.model_copy(update={k: v for k, v in limits.items() if v is not None})
    spec = load_runner_spec(task, runners, root, code_hash)
    if agent or command:
        spec.harness.check(None)
    location = environment.store_url(store or runners.store)
    if "://" not in location and not Path(location).is_file():
        raise InvalidValue(f"{location} is no store's file. Write a URL as http://host:4747.")
    with (
        until_stopped(),
        open_store(location) as opened,
        closing(poll(spec, opened, queue, idle_seconds)) as rollouts,
    ):
        log.info("Working for %s, on up to %d rollouts at once.", location, spec.at_once)
        for rollout in rollouts:
            result = rollout.error if rollout.reward is None else f"reward {rollout.reward:g}"
            log.info("%s", printable(f"{rollout.rollout_id} {rollout.status}: {result}"))
