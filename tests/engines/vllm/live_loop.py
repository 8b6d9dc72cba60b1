"""The whole loop: vLLM samples, verl trains, and vLLM loads the new adapter."""

import re
import subprocess

import torch
import yaml

from etude.config.plans import TrainPlan
from etude.schema.files import read_jsonl
from etude.schema.tables import CALLS
from tests.support.projects import REPOSITORY
from tests.support.reference import reply_logprobs, stock_model


def test_two_versions_with_dvc(project, real_vllm):
    project.params = yaml.safe_load((REPOSITORY / "params.yaml").read_text())
    project.set(
        model={"preset": "smollm2-135m", "device": "cpu", "max_model_len": 1024},
        sampler={"preset": "vllm", "python": real_vllm},
        trainer={"preset": "verl", "python": str(REPOSITORY / ".venv-verl" / "bin" / "python")},
        collect={"tasks": 4, "group_size": 6},
        train={"minibatches": 2},
        # Not greedy, so that the last version's log-probabilities are recorded too.
        evaluate={"val_tasks": 4, "test_tasks": 2, "temperature": 0.8},
    )
    project.commit()
    options = {"cwd": project.root, "env": project.environment(), "stderr": subprocess.STDOUT}
    with (log := project.root.with_name("dvc.log")).open("w") as output:
        run = subprocess.run(["dvc", "repro"], stdout=output, timeout=3600, **options)
    assert run.returncode == 0, log.read_text()
    print(*re.findall("vLLM is ready.*", log.read_text()), sep="\n")

    files = project.files
    model = TrainPlan.read(files.plan("train", "v1")).model
    plain = {
        version: stock_model(model.path, files.checkpoint(version), revision=model.revision)
        for version in ("v0", "v1", "v2")
    }
    for folder, version, parent in [
        (files.rollouts("v1"), "v0", None),
        (files.rollouts("v2"), "v1", "v0"),
        (files.evaluation("v2"), "v2", "v1"),
    ]:
        calls = list(CALLS.read(folder / "calls.parquet"))
        gap = worst_gap(plain[version], calls)
        tokens = sum(len(call.logprobs) for call in calls)
        print(f"{version}: {len(calls)} calls, {tokens} tokens, within {gap:.1e} of Transformers.")
        assert gap < 1e-3
        if parent:
            moved = worst_gap(plain[parent], calls[:8])
            print(f"{version}: up to {moved:.2f} from {parent}.")
            assert moved > 0.02
    for version in ("v1", "v2"):
        first, *_ = read_jsonl(files.rounds(version) / "steps.jsonl")
        print(f"{version}: the trainer's first gap is {first['logprob_gap']:.1e}.")
        assert first["logprob_gap"] < 1e-3
    assert project.json("report/metrics.json")["best"] in plain


@torch.no_grad()
def worst_gap(plain, calls):
    gaps = []
    for call in calls:
        settings = (call.temperature, call.sampling["top_p"])
        expected = reply_logprobs(plain, call.prompt_ids, call.completion_ids, *settings)
        gaps.append(float((expected - torch.tensor(call.logprobs)).abs().max()))
    return max(gaps)
