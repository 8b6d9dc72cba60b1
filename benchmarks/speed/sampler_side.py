"""A group of replies to each prompt from one of three engines, once it is loaded and warm."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
from sides import Json, be_side

# From prompts, and the most tokens of a reply, to the lengths of all the replies.
Sample = Callable[[list[list[int]], int], list[int]]


def sample(job: Json) -> Json:
    engine = {"etude": _etude, "generate": _generate, "vllm": _vllm}[job["engine"]](job)
    engine([list(range(100, 132))], 2)
    began = time.perf_counter()
    lengths = engine([task["ids"] for task in job["tasks"]], job["max_tokens"])
    return {"seconds": time.perf_counter() - began, "lengths": lengths}


def _etude(job: Json) -> Sample:
    from etude.config.plans import CollectPlan
    from etude.engines.embedded.sampler import EmbeddedEngine
    from etude.schema.layout import Project
    from etude.schema.sampling import Decoding

    project = Project(Path(job["project"]))
    plan = CollectPlan.read(project.plan("collect", "v1"))
    engine = EmbeddedEngine(plan.model, plan.sampler, project.root)
    _, sampler = engine.load(project.checkpoint("v0"))

    def run(prompts: list[list[int]], max_tokens: int) -> list[int]:
        futures = [
            sampler.submit(prompt, Decoding(1.0, 1.0, max_tokens=max_tokens, seed=seed))
            for seed, prompt in enumerate(p for p in prompts for _ in range(job["group_size"]))
        ]
        return [len(future.result().token_ids) for future in futures]

    return run


def _generate(job: Json) -> Sample:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    torch.manual_seed(0)

    def run(prompts: list[list[int]], max_tokens: int) -> list[int]:
        rows, lengths = sorted(prompts * job["group_size"], key=len), []
        for at in range(0, len(rows), job["rows"]):
            batch = tokenizer.pad({"input_ids": rows[at : at + job["rows"]]}, return_tensors="pt")
            made = model.generate(**batch, do_sample=True, top_k=None, max_new_tokens=max_tokens)
            for reply in made[:, batch.input_ids.shape[1] :].tolist():
                end = tokenizer.eos_token_id
                lengths.append(reply.index(end) + 1 if end in reply else len(reply))
        return lengths

    return run


def _vllm(job: Json) -> Sample:
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_KVCACHE_SPACE="2",
        # It would keep a core back for an HTTP server, which this side does not have.
        VLLM_CPU_NUM_OF_RESERVED_CPU="0",
    )
    from vllm import LLM, SamplingParams

    llm = LLM(
        job["model"],
        dtype="float32",
        max_model_len=1024,
        max_num_seqs=256,
        enable_prefix_caching=True,
    )

    def run(prompts: list[list[int]], max_tokens: int) -> list[int]:
        settings = SamplingParams(n=job["group_size"], max_tokens=max_tokens, detokenize=False)
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], settings, use_tqdm=False)
        return [len(reply.token_ids) for result in results for reply in result.outputs]

    return run


if __name__ == "__main__":
    be_side(sample)
