"""Overrides and version counts, as `etude run` and the flows apply and save them."""

import shutil

import pytest

from etude.config.compose import compose
from etude.config.layers import read_layer
from etude.config.overrides import changed_params, read_overrides, save_params
from etude.pipeline.executors.dvc.handover import leave_params, take_params
from etude.schema.errors import InvalidValue, Malformed, UnknownName, Unsupported
from etude.schema.layout import Project
from tests.support.projects import REPOSITORY


@pytest.fixture
def root(tmp_path):
    shutil.copy(REPOSITORY / "params.yaml", tmp_path)
    return tmp_path


def write(root, text):
    (root / "params.yaml").write_text(text)


def as_planned(root, *words, versions=None):
    """By way of the files through which `plan` gets them."""
    leave_params(Project(root), changed_params(root, read_overrides(words), versions))
    return compose(root, take_params(Project(root)))


def parents(config):
    return {name: line.parent for name, line in config.versions.items()}


@pytest.mark.parametrize(
    "text",
    ["1e-4", "010", "null", "", "no", "[0.8, 0.9]", "'7'", "a=b", "${oc.env:X}", "2026-01-02"],
)
def test_a_value_means_what_it_would_in_the_file(root, text):
    write(root, f"key: {text}\n")
    assert read_overrides([f"key={text}"]) == read_layer(root / "params.yaml").values


def test_an_override_changes_its_own_key_only(root):
    before = compose(root).settings
    after = as_planned(root, "train.lr=1", "collect={top_p: 0.5}", "train.lr=1e-4").settings
    assert after.train == before.train.model_copy(update={"lr": 1e-4})
    assert after.collect == before.collect.model_copy(update={"top_p": 0.5})


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("model: smollm2-360m", "HuggingFaceTB/SmolLM2-360M-Instruct"),
        ("model: owner/name", "owner/name"),
        ("", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_a_key_under_a_bare_name_keeps_what_was_named(root, line, path):
    write(root, f"{line}\nversions: {{v1: {{from: v0, algorithm: baseline}}}}")
    config = as_planned(root, "model.lora.rank=8", "versions.v1.algorithm.kl=0.5")
    assert (config.settings.model.path, config.settings.model.lora.rank) == (path, 8)
    algorithm = config.versions["v1"].settings.algorithm
    assert (algorithm.name, algorithm.value_of("kl")) == ("baseline", 0.5)


@pytest.mark.parametrize(
    ("word", "kind", "message"),
    [
        ("train.lrr=1", UnknownName, r"^the override train\.lrr: .*'lr'"),
        ("trian.lr=1", UnknownName, r"^the override trian\.lr: .*'trian'.*'train'"),
        ("train.lr=fast", InvalidValue, r"^the override train\.lr: .*'fast'"),
        ("model=smollm2-153m", UnknownName, "^the override model: .*'smollm2-153m'"),
        (
            "versions.v2.train.epochs=0",
            InvalidValue,
            r"^the override versions\.v2\.train\.epochs: ",
        ),
        ("versions.v3.from=v9", UnknownName, r"^the override versions\.v3\.from: .*'v9'"),
        ("train.lr", Malformed, "KEY=VALUE"),
        ("train..lr=1", Malformed, r"'train\.\.lr'"),
        ("gate.on_promote=echo a: b", Malformed, "gate.on_promote: .*YAML"),
    ],
)
def test_a_bad_override_is_named(root, word, kind, message):
    with pytest.raises(kind, match=message):
        as_planned(root, word)


def test_a_mistake_in_the_file_keeps_its_line(root):
    write(root, "# a comment\n\ntrain:\n  lr: 1\n  epoch: 2\nversions: {v1: {from: v0}}")
    with pytest.raises(UnknownName, match=r"params\.yaml, line 5: .*'train\.epoch'"):
        as_planned(root, "train.lr=2", versions=9)


def test_a_count_takes_the_first_versions_or_chains_new_ones(root):
    write(root, "versions:\n  v3: {from: warm, train: {epochs: 2}}\n  warm: {from: v0}\n")
    assert parents(as_planned(root, versions=1)) == {"warm": "v0"}
    config = as_planned(root, versions=4)
    assert parents(config) == {"warm": "v0", "v3": "warm", "v4": "v3", "v5": "v4"}
    assert [line.settings.train.epochs for line in config.versions.values()] == [1, 2, 1, 1]
    with pytest.raises(InvalidValue, match=r"^versions .* 0\."):
        as_planned(root, versions=0)


def test_saving_changes_only_the_lines_concerned_and_keeps_their_comments(root):
    path = root / "params.yaml"
    write(
        root,
        "# Mine.\nmodel: smollm2-135m   # small\nseed:   0\ntrain: {lr: 3.0e-4, epochs: 1}\n"
        "versions:  # lines\n  v1: {from: v0}\n",
    )
    words = ["model.lora.rank=8", "train.epochs=2", "tracking.experiment='no'"]
    changed = changed_params(root, read_overrides(words), 2)
    save_params(path, changed.values)
    assert read_layer(path).values == changed.values
    assert [" ".join(line.split()) for line in path.read_text().splitlines()] == [
        "# Mine.",
        "model: {preset: smollm2-135m, lora: {rank: 8}} # small",
        "seed: 0",
        "train: {lr: 3.0e-4, epochs: 2}",
        "versions: # lines",
        "v1: {from: v0}",
        "v2: {from: v1}",
        'tracking: {experiment: "no"}',
    ]


def test_saving_under_an_alias_is_refused_and_changes_nothing(root):
    text = "collect: &both {max_tokens: 4}\nevaluate: *both\nversions: {v1: {from: v0}}\n"
    write(root, text)
    changed = changed_params(root, {"collect.max_tokens": 8}, None)
    assert changed.values["evaluate"] == {"max_tokens": 4}
    with pytest.raises(Unsupported, match=r"params\.yaml: .*alias"):
        save_params(root / "params.yaml", changed.values)
    assert (root / "params.yaml").read_text() == text
