"""Invariant 1 on the default model and agent: trained ids are the sampled ids."""

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from etude.config.plans import TrainPlan
from etude.schema.files import read_jsonl
from etude.schema.records import Status
from etude.schema.tables import CALLS, ROLLOUTS, SAMPLES
from tests.support.projects import REPOSITORY
from tests.support.reference import reply_logprobs, stock_model


def test_recorded_and_trained_logprobs_match_plain_transformers(project):
    project.params = yaml.safe_load((REPOSITORY / "params.yaml").read_text())
    project.set(
        model={"preset": project.params["model"], "dtype": "float32"},
        collect={"tasks": 3, "group_size": 4, "temperature": 1.1},
        train={"minibatches": 1},
        versions={"v2": {"from": "v1", "collect": {"tasks": 1, "top_p": 0.95}}},
    )
    project.prepare()
    project.make("v1")
    project.stage("collect", "v2")
    files = project.files
    model = TrainPlan.read(files.plan("train", "v1")).model
    tokenizer = AutoTokenizer.from_pretrained(model.path, revision=model.revision)

    for version, parent in [("v1", "v0"), ("v2", "v1")]:
        plain = stock_model(model.path, files.checkpoint(parent), revision=model.revision)
        for call in list(CALLS.read(files.rollouts(version) / "calls.parquet"))[:8]:
            prompt = tokenizer.apply_chat_template(call.messages, add_generation_prompt=True)
            assert call.prompt_ids == prompt["input_ids"]
            settings = (call.temperature, call.sampling["top_p"])
            with torch.no_grad():
                expected = reply_logprobs(plain, call.prompt_ids, call.completion_ids, *settings)
            assert call.logprobs == pytest.approx(expected.tolist(), abs=1e-3)

    rollouts = list(ROLLOUTS.read(files.rollouts("v1") / "rollouts.parquet"))
    assert {rollout.status for rollout in rollouts} == {Status.SUCCEEDED}
    calls = {(c.rollout_id, c.index): c for c in CALLS.read(files.rollouts("v1") / "calls.parquet")}
    samples = list(SAMPLES.read(files.samples("v1") / "samples.parquet"))
    assert any(set(sample.call_index) == {-1, 0, 1} for sample in samples)
    for sample in samples:
        for index in set(sample.call_index) - {-1}:
            call, start = calls[sample.rollout_id, index], sample.call_index.index(index)
            end = start + sample.call_index.count(index)
            assert sample.input_ids[:start] == call.prompt_ids
            assert sample.input_ids[start:end] == call.completion_ids
    [step] = read_jsonl(files.rounds("v1") / "steps.jsonl")
    assert step["logprob_gap"] < 1e-4
    assert step["tokens"] == sum(sum(sample.loss_mask) for sample in samples)
