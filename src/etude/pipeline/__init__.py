"""The pipeline: its table of stages, the stages, and the executors that run them."""

__fingerprint__ = False  # a script that holds an agent may call it, but no agent does


def run_stage(stage: str, *arguments: str) -> None:
    """Runs a stage of the project in the current folder; the per-version ones take its name."""
    from etude.resident.client import hand_over
    from etude.resident.owner import find_owner

    owner = find_owner("etude.pipeline.executors.dvc.worker")
    if not (owner and hand_over(owner, "etude.pipeline.executors.dvc.script", [stage, *arguments])):
        from etude.pipeline.executors.dvc.script import run_script

        run_script(owner, stage, *arguments)
