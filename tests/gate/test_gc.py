import hashlib

import dvc  # noqa: F401  Its log keeps the stream that it finds, which a test's capture would close.
import pytest

from etude.cli.main import main
from etude.schema.errors import NotFound
from tests.gate.conftest import GatedProject


def with_optimizer(folder):
    return {path.parents[1].name for path in folder.glob("*/checkpoint/optimizer.safetensors")}


def test_the_champion_and_the_one_before_it_keep_everything(promoted):
    champions = [promoted.champion]
    for seed, letters in enumerate(("abcdefghij", "klmnopqrst")):
        promoted.prefer(letters)
        promoted.set(data={"seed": seed})
        champions.append(promoted.run().version_id)
    assert promoted.champion == champions[-1]
    before = promoted.snapshot("history/**/*")
    main(["gc", "--keep", "1", "--dry-run"])
    assert promoted.snapshot("history/**/*") == before
    main(["gc", "--keep", "1"])
    gone = before.keys() - promoted.snapshot("history/**/*").keys()
    assert {path for path in gone if "/evaluations/" not in path} == {
        f"history/versions/{champions[0]}/checkpoint/optimizer.safetensors"
    }
    assert len(gone) > 1
    main(["rollback"])
    main(["rollback"])
    assert promoted.history.champion.verified().parent.name == champions[0]


def test_freed_states_leave_dvcs_cache_and_nothing_is_trained_again(tmp_path, tiny_model):
    project = GatedProject(tmp_path / "project", tiny_model())
    project.set(collect={"tasks": 2}, evaluate={"val_tasks": 2, "test_tasks": 2})
    project.commit()

    def is_cached(content):
        name = hashlib.md5(content).hexdigest()
        return (project.root / ".dvc/cache/files/md5" / name[:2] / name[2:]).exists()

    def state(version):
        return (project.files.checkpoint(version) / "optimizer.safetensors").read_bytes()

    project.command("etude", "run")
    project.commit()
    committed = state("v1")
    run = ("etude", "run", "--versions", "2", "train.lr=0.02")
    project.command(*run)
    old, new = state("v1"), state("v2")
    output = project.command(*run, "keep=1")
    assert "of optimizer states" in output
    assert with_optimizer(project.files.runs) == {"v2"}
    assert [is_cached(content) for content in (committed, old, new)] == [True, False, True]
    before = project.snapshot("runs/v*/**/*")
    assert "train.py" not in project.command(*run)
    assert project.snapshot("runs/v*/**/*") == before
    with project, pytest.raises(NotFound, match=r"v2 .* v1.*`dvc repro --force`"):
        project.stage("train", "v2")
