"""EMPO² through the stages, with a tiny policy and the real embedder."""

import json
import math

import pytest
import torch
from transformers import AutoTokenizer

import etude
from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.loading import open_model
from etude.schema.errors import Unloadable, Unsupported
from etude.schema.sampling import Decoding
from etude.schema.tables import CALLS
from etude.schema.version import Version, read_memory
from tests.support.projects import ProbeProject
from tests.support.reference import reply_logprobs, stock_model
from tests.support.stage import chat, client_for, recording_gateway, run_agent
from tests.support.talker import talking

# As the tiny model's tokenizer spells the line before the tips.
HEADING = "ips from earlier attempts"
EMPO2 = {"preset": "empo2", "tips_share": 1, "off_policy_share": 0.5, "tips_shown": 2}


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    """v1 has no tips to show yet, v2 keeps its tips, v3 loses them, and v4 is plain GRPO."""
    with ProbeProject(tmp_path_factory.mktemp("empo2") / "project", tiny_model()) as project:
        lines = {f"v{n}": {"from": f"v{n - 1}"} for n in range(1, 5)}
        lines["v3"]["algorithm"] = {"importance_cap": 2}
        lines["v4"]["algorithm"] = "grpo"
        project.set(
            algorithm=EMPO2 | {"memory_size": 100, "min_similarity": 0},
            train={"minibatches": 1, "lr": 0.002},
            versions=lines,
            tracking={"monitors": []},
        )
        project.prepare()
        for version in lines:
            project.make(version)
        project.decode = AutoTokenizer.from_pretrained(tiny_model()).decode
        yield project


def test_the_memory_is_part_of_the_version_and_outlasts_other_algorithms(run):
    first, second, third, fourth = (read_memory(run.files.checkpoint(f"v{n}")) for n in range(1, 5))
    rewards = etude.load("v1", project=run.root).rollouts.set_index("rollout_id").reward
    assert len(first.tips) > 50
    assert all(tip.score == rewards[tip.rollout_id] for tip in first.tips)
    assert (len(second.tips), first.tips[0] in second.tips) == (100, False)
    assert first.tips[-1] in second.tips
    assert (third.rounds, fourth) == (3, third)


def test_tips_reach_the_model_and_no_off_policy_sample(run):
    for version, were_shown, are_kept in (("v1", 0, 0), ("v2", 1, 1), ("v3", 1, 0), ("v4", 0, 0)):
        _, calls, samples = etude.load(version, project=run.root)
        assert {HEADING in run.decode(ids) for ids in calls.prompt_ids} == {were_shown}
        assert {len(json.loads(tips)) for tips in calls.tips} == {2 * were_shown}
        assert {HEADING in run.decode(ids) for ids in samples.input_ids} == {are_kept}
        assert set(samples.off_policy) == {were_shown and not are_kept}
        assert HEADING not in "".join(calls.messages)
    rollouts, _, samples = etude.load("v3", project=run.root)
    tasks = dict(zip(rollouts.rollout_id, map(json.loads, rollouts.task), strict=True))
    for name, ids in zip(samples.rollout_id, samples.input_ids, strict=True):
        assert (
            run.decode(ids[:-1]) == f"<|im_start|>u{tasks[name]['question']}<|im_end|><|im_start|>a"
        )


@torch.no_grad()
def test_the_off_policy_loss_is_the_plain_computations(run, tiny_model):
    model = stock_model(tiny_model(), run.files.checkpoint("v2"))
    _, calls, samples = etude.load("v3", project=run.root)
    calls, terms, ratios = calls.set_index("rollout_id"), [], []
    for sample in samples.itertuples():
        reply, advantage = sample.input_ids[-1:].tolist(), sample.advantages[-1]
        new, old = (
            float(reply_logprobs(model, prompt.tolist(), reply))
            for prompt in (sample.input_ids[:-1], calls.prompt_ids[sample.rollout_id])
        )
        ratios.append(ratio := math.exp(new - old))
        clipped = min(ratio, 1.3) if advantage > 0 else max(ratio, 0.8)
        terms.append(-advantage * clipped * (new >= math.log(0.001)))
    assert min(ratios) < 0.8 < 1.3 < max(ratios)
    step = json.loads((run.files.rounds("v3") / "steps.jsonl").read_text())
    assert step["loss"] == pytest.approx(sum(terms) / len(terms), abs=1e-5)
    kept = json.loads((run.files.rounds("v2") / "steps.jsonl").read_text())
    assert kept["logprob_gap"] < 1e-5


@pytest.mark.parametrize("is_asked", [False, True])
def test_evaluation_and_serving_have_tips_only_when_asked(run, is_asked):
    run.set(evaluate={"tips": is_asked})
    run.stage("plan")
    run.stage("evaluate", "v3")
    calls = list(CALLS.read(run.files.evaluation("v3") / "calls.parquet"))
    assert {(HEADING in run.decode(c.prompt_ids), bool(c.tips)) for c in calls} == {(is_asked,) * 2}
    with run.serving("--version", "v3") as url:
        usage = chat(etude.LLM(url, "any"), calls[0].messages).usage
    assert usage.prompt_tokens == calls[0].prompt_tokens


def test_tips_are_streamed_with_and_left_out_where_they_do_not_fit(run, tiny_model, tmp_path):
    def agent(task, llm):
        question = {"role": "user", "content": "train 1" + " " * 400 * task["n"]}
        with client_for(llm) as client:
            options = {"model": llm.model, "stream": True, "max_tokens": 60}
            return len(list(client.chat.completions.create(messages=[question], **options)))

    model = ModelSettings(path=str(tiny_model()), device="cpu", max_model_len=480)
    memory, where = read_memory(run.files.checkpoint("v3")), (Decoding(1, 1, 9), tmp_path, None)
    with (
        open_model(model, SamplerSettings.of(cache_mb=4), *where, memory=memory) as policy,
        recording_gateway(tmp_path / "store.db", policy) as store,
    ):
        transcripts = run_agent(store, agent, 2)
    assert [len(transcript.calls[0].tips) for transcript in transcripts] == [2, 0]
    assert "tips:" in str(transcripts[0])


def test_a_stage_that_dies_while_it_writes_tips_repeats_no_rollout(project, monkeypatch):
    monkeypatch.setenv("PROBE_JOURNAL", str(journal := project.root / "journal"))
    project.set(algorithm=EMPO2, collect={"tasks": 2}, train={"online_steps": 2})
    project.prepare()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("etude.collection.sources.tips.read_tip", lambda reply: 1 / 0)
        project.stage("collect", "v1")
    project.make("v1")
    finished = journal.read_text().split()
    assert len(finished) == len(set(finished)) == 2 * 16
    assert read_memory(checkpoint := project.files.checkpoint("v1")).rounds == 2
    assert Version.read(checkpoint).cursor == 4


def test_what_empo2_cannot_use_stops_the_plan(project):
    project.set(algorithm={"preset": "empo2", "embedder": "conf"})
    with pytest.raises(Unloadable, match=r"line \d+.*conf .*config\.json"):
        project.stage("plan")
    with talking(lambda question: "7") as model:
        line = {"from": "v0", "sampler": {"preset": "openai", **model.endpoint}}
        project.params["algorithm"] = "empo2"
        project.set(versions={"v1": line})
        with pytest.raises(Unsupported, match=r"empo2 .*`embedded`"):
            project.stage("plan")
