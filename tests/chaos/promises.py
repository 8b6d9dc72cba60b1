"""What must hold of a finished run, whatever it went through."""

import json
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
from mlflow import MlflowClient
from safetensors.numpy import load_file

from etude.collection.budget import Budget
from etude.config.plans import TrainPlan
from etude.history.folder import History
from etude.history.provenance import PROVENANCE_FILE
from etude.training.async_rounds import lags_in
from etude.training.checkpointer import Checkpointer
from etude.training.learner import Learner
from etude.training.placement import LazyTrainer
from tests.chaos.world import GROUP_SIZE, TASKS, TEST_TASKS, VAL_TASKS


def check_rollouts(world):
    files, kept = world.project.files, set()
    rounds = [*files.round_folders("v1"), *files.round_folders("v2")]
    sizes = {folder / "rollouts": TASKS * GROUP_SIZE for folder in rounds}
    sizes |= {files.evaluation(version): VAL_TASKS for version in ("v0", "v1", "v2")}
    sizes |= dict.fromkeys(files.runs.glob("test/*"), TEST_TASKS)
    assert len(sizes) == 3 + 3 + 2
    names = Counter()
    for folder, size in sizes.items():
        rollouts = pq.read_table(folder / "rollouts.parquet").to_pylist()
        calls = pq.read_table(folder / "calls.parquet").to_pylist()
        assert len(rollouts) == size, folder
        assert all(rollout["reward"] in (0, 0.2, 1) for rollout in rollouts), folder
        own = sorted(call["rollout_id"] for call in calls if not call["auxiliary"])
        assert own == sorted(rollout["rollout_id"] for rollout in rollouts), folder
        names.update(own)
        kept |= {(rollout["rollout_id"], rollout["ended_at"]) for rollout in rollouts}
    assert max(names.values()) == 1
    # One that was run again would have ended at another time.
    assert world.finished, "no store was seen"
    lost = {rollout: store for rollout, store in world.finished.items() if rollout not in kept}
    assert not lost, (Counter(lost.values()), lost)
    for folder in rounds:
        ledger = json.loads((folder / "samples/ledger.json").read_text())
        assert ledger["trained"] + sum(ledger["left_out"].values()) == TASKS * GROUP_SIZE


def check_champion(world):
    project, history = world.project, History.of(world.project.files)
    assert [event.kind for event in history.events()] == ["tried", "passed", "promoted"]
    best = project.files.checkpoint(project.json("report/metrics.json")["best"])
    assert content(history.champion.verified()) == content(best)
    weights = load_file(best / "adapter/adapter_model.safetensors")
    assert all(abs(tensor).max() < 100 for tensor in weights.values())
    client = MlflowClient(world.mlflow.url, world.mlflow.url)
    registered = client.get_model_version_by_alias(world.experiment, "champion")
    assert history.champion.card.id in registered.tags.values()


def check_weights(world):
    """Trains each version again from its samples, undisturbed."""
    files = world.project.files
    for version in ("v1", "v2"):
        plan = TrainPlan.read(files.plan("train", version))
        saves = Checkpointer(
            world.folder / f"again-{version}/saves", files.checkpoint(plan.parent), 0
        )
        with LazyTrainer(plan, files.root, persistent=False) as trainer:
            for folder in files.round_folders(version):
                is_streamed = plan.train.max_staleness
                rounds = saves.rounds_by_weights, saves.position.round
                lags = lags_in(folder / "rollouts", *rounds) if is_streamed else {}
                Learner(plan, trainer, saves, Budget(files), lambda _: None).update(folder, lags)
        assert saves.step > 0
        trained = content(files.checkpoint(version))
        del trained[Path(PROVENANCE_FILE)]  # which the stage adds after the last step
        assert content(saves.checkpoint) == trained


def content(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
