import subprocess
from dataclasses import replace

import pytest
from huggingface_hub import constants

from etude.cli.doctor import disk
from etude.config.compose import compose
from etude.engines.embedded.shape import read_shape
from etude.engines.hub import config_folder
from etude.pipeline.preflight import Preflight
from etude.schema.files import size_of


def planned(project):
    preflight = Preflight(project.files, compose(project.root))
    return preflight, read_shape(preflight.model, config_folder(preflight.model, project.root))


def estimate(project):
    return {use.name: use for use in disk.checkpoint_copies(*planned(project))}


def test_the_estimate_is_what_training_on_full_weights_writes(project):
    project.set(model={"lora": None}, train={"online_steps": 2}, tracking={"monitors": []})
    uses = estimate(project)
    project.prepare()
    project.make("v1")
    versions = sum(size_of(project.files.checkpoint(name)) for name in ("v0", "v1"))
    saves = sum(map(size_of, project.files.work.glob("train@v1/*/saves")))
    assert uses["versions"].size == pytest.approx(versions, rel=0.1)
    assert 0 < saves < uses["history"].size + uses["its backup"].size


def test_a_linked_cache_and_an_mlflow_server_take_no_room_here(project):
    assert {"DVC's cache", "MLflow"} <= estimate(project).keys()
    subprocess.run(["git", "init", "-q"], cwd=project.root, check=True)
    subprocess.run(["dvc", "cache", "dir", "far away"], cwd=project.root, check=True)
    assert estimate(project)["DVC's cache"].folder.resolve() == project.root.resolve() / "far away"
    (project.root / ".dvc/config.local").write_text('[cache]\n    type = "reflink,hardlink"\n')
    project.set(tracking={"uri": "http://127.0.0.1:1"})
    assert not {"DVC's cache", "MLflow"} & estimate(project).keys()


def test_only_weights_that_the_cache_lacks_are_downloaded(project, tmp_path, monkeypatch):
    _, shape = planned(project)
    (folder := tmp_path / "hub/models--a--b/snapshots" / ("0" * 40)).mkdir(parents=True)
    (folder / "config.json").write_text('{"torch_dtype": "bfloat16"}')
    (folder / "first.safetensors").write_bytes(bytes(300))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    project.set(model={"path": "a/b", "revision": "0" * 40})
    preflight = Preflight(project.files, compose(project.root))
    [use] = disk._download(preflight, replace(shape, parameters=1000))
    assert (use.folder, use.size) == (folder, 1700)
