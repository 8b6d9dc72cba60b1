"""A new sampler is one file and one line of the registry."""

import pytest

from etude.cli.doctor import examine
from etude.config.components import SamplerSettings, TrainerSettings
from etude.engines.registry import SAMPLERS
from etude.schema.errors import InvalidValue


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(SAMPLERS, "constant", "tests.engines.toy_sampler:ConstantSampler")


def test_a_toy_sampler_answers_the_agent_and_its_own_key_reruns_the_stage(project):
    rewards, plans = [], []
    for text in ("7", "3"):
        project.set(sampler={"preset": "constant", "text": text})
        project.prepare()
        project.stage("evaluate", "v0")
        rewards.append(project.json("runs/v0/eval/metrics.json")["reward"])
        plans.append(project.json("runs/plan/evaluate.json")["sampler"])
    assert rewards == pytest.approx([1, 0.2])
    assert plans == [{"name": "constant", "text": text} for text in ("7", "3")]


def test_its_check_is_run_by_plan_and_by_doctor(project):
    project.set(sampler={"preset": "constant", "text": ""}, algorithm="baseline")
    with pytest.raises(InvalidValue, match=r"params.yaml, line \d+: sampler.text") as refusal:
        project.stage("plan")
    failed = next(finding for finding in examine(project.files) if finding.status == "FAIL")
    assert failed.text == str(refusal.value)


@pytest.mark.parametrize(
    ("kind", "own"), [(SamplerSettings, "cache_mb"), (TrainerSettings, "devices")]
)
def test_settings_that_were_stored_with_every_back_ends_keys_are_read(kind, own):
    stored = kind.all_keys()(name="embedded", python="bin/python", **{own: 2}).model_dump()
    settings = kind.of(**stored)
    assert (getattr(settings, own), "python" in settings.model_dump()) == (2, False)
