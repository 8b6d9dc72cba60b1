"""`etude dev`: runs the agent on a few training tasks, and trains nothing."""

from etude.api.dev import try_out
from etude.collection.sources.base import draw
from etude.config.compose import compose
from etude.pipeline.splitting import splits_of
from etude.schema.errors import CheckFailed
from etude.schema.layout import Project


def run(tasks: int, group_size: int, version: str | None) -> None:
    project = Project()
    config = compose(project.root)
    run = config.settings
    # Training tasks only: what is looked at while fixing an agent is no longer held out.
    pool = splits_of(project, run).tasks["train"]
    first = draw(pool, run.seed, 0, min(tasks, len(pool)))
    tryout = try_out(config, project, first, tasks, group_size, version)
    if all(transcript.rollout.reward is None for transcript in tryout.transcripts):
        raise CheckFailed("no rollout has a reward.")
