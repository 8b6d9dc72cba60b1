import re

import pytest
from pydantic import BaseModel

from etude.config.settings import Settings
from etude.schema.errors import InputError
from tests.support.projects import REPOSITORY


def test_later_layers_win(composed, tmp_path):
    (tmp_path / "conf/algorithm/careful.yaml").write_text("kl: 0.5\ntrain: {lr: 1e-6, epochs: 3}\n")
    config = composed(
        "collect: {max_tokens: 9}\n"
        "train: {lr: 3e-3}\n"
        "algorithm: {preset: grpo, entropy: 0.1}\n"
        "versions:\n"
        "  b: {from: a, algorithm: careful, train: {epochs: 2}}\n"
        "  a: {from: v0}\n"
    )
    assert list(config.versions) == ["a", "b"]
    run, a, b = config.settings, *(line.settings for line in config.versions.values())
    assert a == run
    assert (run.collect.max_tokens, run.evaluate.max_tokens) == (9, 32)
    assert (run.train.lr, run.algorithm.entropy, run.algorithm.kl) == (3e-3, 0.1, 0)
    assert (b.train.lr, b.train.epochs, b.algorithm.kl) == (1e-6, 2, 0.5)


@pytest.mark.parametrize("choice", ["owner/name", "{path: owner/name}"])
def test_a_model_of_ones_own_inherits_no_revision(composed, choice):
    model = composed(f"model: {choice}\n").settings.model
    assert (model.path, model.revision) == ("owner/name", None)


def test_lora_null_means_full_weights_and_an_empty_section_means_nothing(composed):
    settings = composed("model: {preset: smollm2-135m, lora: null}\ndata:\ncollect:\n").settings
    assert (settings.model.lora, settings.collect.max_tokens) == (None, 32)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ntrain:\n  lrr: 1\n", "line 3: unknown key 'train.lrr'. Did you mean 'lr'?"),
        (
            "model: {preset: smollm2-135m, lora: {rnak: 2}}\n",
            "unknown key 'model.lora.rnak'. Did you mean 'rank'?",
        ),
        ("train: {lr: -1}\n", "line 1: train.lr is -1, but should be greater than 0"),
        ("train: {lr: .nan}\n", "train.lr is nan"),
        ("train: {epochs: yes}\n", "'epochs' cannot be true or false"),
        ("train: fast\n", "train must be a mapping"),
        ("collect: [1]\n", "collect has a list where a mapping belongs"),
        ("collect: {group_size: 1}\n", "collect.group_size is 1"),
        ("collect: {temperature: 0}\n", "collect.temperature is 0"),
        ("algorithm: gpro\n", "no algorithm named 'gpro' in conf/algorithm/. Did you mean 'grpo'?"),
        ("model: {max_model_len: 9}\n", "model needs `preset` or `path`"),
        ("task: 3\n", "task must be a preset's name or a mapping"),
        (
            "model: {preset: smollm2-135m, lora: null, dtype: bfloat16}\n",
            "bfloat16 rounds small updates away",
        ),
        (
            "model: {preset: smollm2-135m, lora: null, quantization: {load_in_4bit: true}}\n",
            "`quantization` needs `lora`",
        ),
        ("seed: ${nothing}\n", "line 1: seed: Interpolation key 'nothing' not found"),
        ("seed: 1\nseed: 2\n", "line 2: not valid YAML: the key seed is on line 1 too"),
        ("train:\n\tlr: 1\n", "line 2: not valid YAML: it has a tab"),
        ("- versions\n", "expected settings"),
        ("versions: {}\n", "`versions` needs a line"),
        ("versions: {1: {from: v0}}\n", "'1' cannot name a version"),
        ("versions: {a/b: {from: v0}}\n", "'a/b' cannot name a version"),
        ("versions: {test: {from: v0}}\n", "'test' is reserved"),
        ("versions: {v1: {form: v0}}\n", "v1 needs a parent"),
        ("versions: {v1: {from: v0, model: x}}\n", "a version cannot set 'model'"),
        ("versions: {v1: {from: v2}, v2: {from: v1}}\n", "v1 -> v2 -> v1 is a circle"),
        ("versions:\n  v1: {from: v0}\n  v2: {from: v1, train: {l: 1}}\n", "line 3: unknown key"),
    ],
)
def test_a_mistake_is_named_with_its_place(composed, text, message):
    with pytest.raises(InputError, match=rf"params\.yaml.*{re.escape(message)}"):
        composed(text)


def test_a_mistake_in_a_preset_is_placed_in_the_preset(composed, tmp_path):
    (tmp_path / "conf/task/mine.yaml").write_text("deps: []\nagnet: mine.py:solve\n")
    with pytest.raises(InputError, match=r"mine\.yaml, line 2: .*Did you mean 'agent'"):
        composed("task: mine\n")


def test_every_setting_is_documented():
    manual = (REPOSITORY / "docs/configuration.md").read_text()

    def keys(model, prefix=""):
        for name, value in model:
            yield from (
                keys(value, f"{prefix}{name}.") if isinstance(value, BaseModel) else [prefix + name]
            )

    settings = Settings(task={"agent": "a:b"}, model={"path": "m"})
    assert [key for key in keys(settings) if f"`{key}`" not in manual] == []


def test_a_templates_file_replaces_a_presets_text(composed):
    prompt = composed("task: maths\nresources: {prompt: {file: p.txt}}\n").settings.resources[
        "prompt"
    ]
    assert (prompt.template, prompt.file) == (None, "p.txt")
