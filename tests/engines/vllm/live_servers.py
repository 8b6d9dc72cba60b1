"""What no recording can show. Only `make test-vllm` runs these."""

import ipaddress
import re
import time
from contextlib import closing

import httpx2
import psutil
import pytest
import torch

from etude.config.components import SamplerSettings
from etude.engines.vllm.sampler import VllmSampler
from etude.schema.errors import EtudeError
from etude.schema.sampling import Decoding
from tests.engines.vllm.opening import open_policy
from tests.support.processes import is_gone, wait_until
from tests.support.reference import reply_logprobs, stock_model


def metric(server, name):
    text = httpx2.get(server.base_url.removesuffix("v1") + "metrics", trust_env=False).text
    return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)))


@torch.no_grad()
def worst_gap(plain, prompts, completions):
    return max(
        float((reply_logprobs(plain, prompt, c.token_ids) - torch.tensor(c.logprobs)).abs().max())
        for prompt, c in zip(prompts, completions, strict=True)
    )


def test_a_reply_that_is_cut_short_is_aborted(real_server):
    server = real_server("fit")
    with closing(VllmSampler([server], "etude", 512, [])) as sampler:
        assert len(sampler.submit([2], Decoding(1, 1, 500), lambda _: True).result().token_ids) == 1
        # A call that outlasts the first, had that gone on.
        sampler.submit([3], Decoding(1, 1, 510)).result()
    wait_until(lambda: metric(server, "num_requests_running") == 0)
    assert 510 < metric(server, "generation_tokens_total") < 1000


@pytest.mark.parametrize(
    ("version", "layout"),
    [("full", {"replicas": 2, "args": ["--stream-interval", "4"]}), ("v1", {"tensor_parallel": 2})],
)
def test_hundreds_of_calls_on_several_processes(real_vllm, model, root, version, layout):
    settings = SamplerSettings.of(name="vllm", python=real_vllm, **layout)
    checkpoint, before = root / "runs" / version, psutil.Process().children(recursive=True)
    prompts = [[0, 2 + number // 8, 1] for number in range(304)]
    with open_policy(model, settings, root, checkpoint) as (_, sampler):
        began = time.monotonic()
        futures = [sampler.submit(p, Decoding(1, 1, 16, seed)) for seed, p in enumerate(prompts)]
        completions = [future.result() for future in futures]
        seconds = time.monotonic() - began
        ours = set(psutil.Process().children(recursive=True)) - set(before)
        sockets = [socket for process in ours for socket in process.net_connections()]
    assert all(is_gone(process.pid) for process in ours)
    addresses = {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    assert addresses and all(ipaddress.ip_address(ip).is_loopback for ip in addresses), sockets
    gap = worst_gap(stock_model(root / "base", checkpoint), prompts, completions)
    print(f"{layout}: {len(prompts)} calls in {seconds:.1f} s, within {gap:.1e}.")
    assert gap < 1e-3


def test_a_lack_of_memory_names_the_settings(real_vllm, model, root, monkeypatch):
    monkeypatch.delenv("VLLM_CPU_KVCACHE_SPACE")
    settings = SamplerSettings.of(name="vllm", python=real_vllm, gpu_memory_utilization=1)
    with pytest.raises(EtudeError) as failure, open_policy(model, settings, root, None):
        pass
    print(failure.value)
    assert "Lower sampler.gpu_memory_utilization" in str(failure.value).splitlines()[-1]
