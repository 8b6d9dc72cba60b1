"""`etude dev`"""

from etude.config.compose import compose
from etude.data.splits import draw, make_splits
from etude.pipeline.dev import try_out
from etude.schema.errors import EtudeError
from etude.schema.layout import Project


def run(tasks: int, group_size: int, version: str | None) -> None:
    project = Project()
    config = compose(project.root)
    run = config.settings
    sizes = run.evaluate.val_tasks, run.evaluate.test_tasks
    # Training tasks only: what is looked at while mending an agent is no longer held out.
    pool = make_splits(run.task, run.data, *sizes, project.root).tasks["train"]
    first = draw(pool, run.seed, 0, min(tasks, len(pool)))
    tryout = try_out(config, project, first, tasks, group_size, version)
    if all(transcript.rollout.reward is None for transcript in tryout.transcripts):
        raise EtudeError("no rollout has a reward.")
