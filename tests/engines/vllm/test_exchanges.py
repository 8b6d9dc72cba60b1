"""Etude and a real vLLM server: replayed by `make test`, and live under `make test-vllm`."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from etude.config.components import SamplerSettings
from etude.config.settings import LoraSettings
from etude.engines.loading import open_model
from etude.engines.vllm.checks import check_server
from etude.engines.vllm.server import Adapter, ServerError, VllmServer
from etude.engines.vllm.settings import arguments
from etude.schema.errors import Inaccessible, UnknownName, WrongServer
from etude.schema.messages import Message
from etude.schema.queries import Query
from etude.schema.sampling import Decoding
from tests.engines.vllm.opening import open_policy
from tests.engines.vllm.small_model import OTHER_END
from tests.engines.vllm.tape import RECORDINGS
from tests.support.models import END
from tests.support.reference import reply_logits, reply_logprobs, stock_model

PROMPT = [0, 22, 9, 10, 1, 0, 2]


def sample(sampler, decoding, stop_at=None, prompt=PROMPT):
    heard = []

    def listener(token):
        heard.append(token)
        return len(heard) == stop_at

    completion = sampler.submit(prompt, decoding, listener).result()
    assert [token.id for token in heard] == completion.token_ids
    assert [token.logprob for token in heard] == completion.logprobs
    return completion, heard


@torch.no_grad()
def expected(root, checkpoint, completion, *settings):
    plain = stock_model(root / "base", checkpoint)
    logprobs = reply_logprobs(plain, PROMPT, completion.token_ids, *settings)
    return pytest.approx(logprobs.tolist(), abs=1e-3)


def adapters_on(settings):
    return [card["id"] for card in VllmServer.attached(settings).models() if card["parent"]]


def test_servers_start_as_the_recorded_one_did(model, real_vllm):
    line = arguments(model, SamplerSettings.of(name="vllm"), Path("/project/base"), 4, on_gpu=False)
    path = RECORDINGS / "arguments.json"
    if real_vllm and os.environ.get("ETUDE_TEST_RECORD"):
        path.write_text(json.dumps(line) + "\n")
    assert line == json.loads(path.read_text())


def test_logprobs_are_those_of_the_distribution_drawn_from(model, attached, root):
    with open_policy(model, attached, root, None) as (_, sampler):
        for settings in [(1.0, 1.0), (0.6, 1.0), (1.3, 0.7)]:
            completion, _ = sample(sampler, Decoding(*settings, max_tokens=4, seed=1))
            assert completion.logprobs == expected(root, None, completion, *settings)


def test_each_version_is_sampled_with_its_own_adapter(model, attached, root, tape):
    for name, other in [("v1", "v2"), ("v2", "v1")]:
        with open_policy(model, attached, root, root / "runs" / name) as (_, sampler):
            completion, _ = sample(sampler, Decoding(1, 1, max_tokens=4, seed=1))
        assert completion.logprobs == expected(root, root / "runs" / name, completion)
        assert completion.logprobs != expected(root, root / "runs" / other, completion)
        assert completion.logprobs != expected(root, None, completion)
    assert adapters_on(attached) == []


def test_a_seed_repeats_its_reply(model, attached, root):
    with open_policy(model, attached, root, None) as (_, sampler):
        replies = [
            sample(sampler, Decoding(1, 1, max_tokens=3, seed=seed))[0].token_ids
            for seed in (-1, -1, 2**70 + 5)
        ]
    assert replies[0] == replies[1] != replies[2]


def test_a_greedy_choice_is_certain(model, attached, root):
    with open_policy(model, attached, root, None) as (_, sampler):
        completion, heard = sample(sampler, Decoding(0, 1, max_tokens=4, top_logprobs=3))
    logits = reply_logits(stock_model(root / "base"), PROMPT, completion.token_ids)
    assert completion.token_ids == logits.argmax(-1).tolist()
    assert (completion.logprobs, completion.finish_reason) == ([0.0] * 4, "length")
    assert [token.likeliest for token in heard] == [[(token.id, 0.0)] for token in heard]


def test_the_likeliest_tokens_are_ranked_and_could_be_drawn(model, attached, root):
    with open_policy(model, attached, root, None) as (_, sampler):
        completion, heard = sample(sampler, Decoding(1, 1, 4, seed=1, top_logprobs=2))
        _, [narrow] = sample(sampler, Decoding(1, 0.2, 1, seed=1, top_logprobs=20))
    logits = reply_logits(stock_model(root / "base"), PROMPT, completion.token_ids)
    for token, row in zip(heard, logits.log_softmax(-1), strict=True):
        ids, logprobs = zip(*token.likeliest, strict=True)
        assert list(ids) == row.topk(2).indices.tolist()
        assert list(logprobs) == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)
    assert any(token.id not in dict(token.likeliest) for token in heard)
    assert 0 < len(narrow.likeliest) < 20
    assert sum(torch.tensor(p).exp() for _, p in narrow.likeliest) == pytest.approx(1, abs=1e-3)


def test_each_end_token_ends_the_reply_and_is_part_of_it(model, attached, root):
    with open_policy(model, attached, root, None) as (_, sampler):
        for end, prompt in [(END, [0, 14, 30]), (OTHER_END, [0, 13, 2])]:
            completion, heard = sample(sampler, Decoding(0, 1, max_tokens=8), prompt=prompt)
            assert (completion.token_ids[-1], completion.finish_reason) == (end, "stop")
            assert [token for token in heard if token.is_end] == heard[-1:]


def test_a_listener_ends_the_reply_at_its_token(model, attached, root):
    with open_policy(model, attached, root, None) as (_, sampler):
        whole, _ = sample(sampler, Decoding(0, 1, max_tokens=4))
        cut, _ = sample(sampler, Decoding(0, 1, max_tokens=4), stop_at=2)
    assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:2], "stop")


def test_the_gateway_records_the_ids_and_the_temperature_used(model, attached, root):
    async def ask(policy, **options):
        return await policy.begin(Query([Message.of("user", "hi")], **options), 1, None).reply

    with open_model(model, attached, Decoding(1, 1, 4), root, root / "runs" / "v1") as policy:
        whole = asyncio.run(ask(policy))
        stopped = asyncio.run(ask(policy, stop=[policy.chat.decode(whole.completion_ids[1:2])]))
        cold = asyncio.run(ask(policy, temperature=0.001, max_tokens=1))
    assert whole.prompt_ids == PROMPT
    assert stopped.completion_ids == whole.completion_ids[:2]
    assert cold.sampling["temperature"] == 0.01


def test_adapters_that_killed_stages_left_are_swept(model, attached, root):
    server, (v1, v2) = VllmServer.attached(attached), (root / "runs" / v for v in ("v1", "v2"))
    left = Adapter.read(v1 / "adapter")
    left.load(server)
    left.load(server)
    Adapter("someone-elses", left.folder, left.rank).load(server)
    with open_policy(model, attached, root, v2):
        assert adapters_on(attached) == ["someone-elses", Adapter.read(v2 / "adapter").name]
    server.unload("someone-elses")


def test_an_adapter_that_the_server_lost_is_loaded_again(model, attached, root):
    checkpoint = root / "runs" / "v1"
    with open_policy(model, attached, root, checkpoint) as (_, sampler):
        VllmServer.attached(attached).unload(Adapter.read(checkpoint / "adapter").name)
        completion, _ = sample(sampler, Decoding(1, 1, max_tokens=2, seed=1))
    assert completion.logprobs == expected(root, checkpoint, completion)


def test_an_adapter_is_named_by_its_content(root, tmp_path):
    v1, v2 = (root / "runs" / name / "adapter" for name in ("v1", "v2"))
    copy = shutil.copytree(v1, tmp_path / "copy")
    assert Adapter.read(copy).name == Adapter.read(v1).name != Adapter.read(v2).name


def test_a_refused_call_fails_alone(model, attached, root):
    with open_policy(model, attached, root, None) as (_, sampler):
        with pytest.raises(ServerError, match=r"status 400.*temperature"):
            sample(sampler, Decoding(3, 1, max_tokens=1))
        assert len(sample(sampler, Decoding(0, 1, max_tokens=1))[0].token_ids) == 1


def test_a_fit_server_passes_and_is_left_as_it_was(model, attached, root):
    check_server(model, attached, root)
    assert adapters_on(attached) == []
    assert list(root.glob(".adapter*")) == []


def test_a_server_that_does_not_fit_the_settings_is_refused(model, attached, root):
    for model_changes, changes, kind, hint in [
        ({"path": "other/model"}, {}, WrongServer, "base, .*other/model"),
        ({"max_model_len": 513}, {}, WrongServer, " 512 .*--max-model-len 513"),
        (
            {"lora": LoraSettings(rank=9)},
            {},
            WrongServer,
            "greater than max_lora_rank.*--max-lora-rank 16",
        ),
        ({}, {"model": "etud"}, UnknownName, "'etud'.*'etude'"),
        ({}, {"api_key": None}, Inaccessible, "status 401.*sampler.api_key"),
    ]:
        with pytest.raises(kind, match=hint):
            check_server(
                model.model_copy(update=model_changes), attached.model_copy(update=changes), root
            )


def test_a_stock_server_is_refused(model, attached, root):
    with pytest.raises(WrongServer, match="--logprobs-mode processed_logprobs"):
        check_server(model, attached, root)
    with pytest.raises(ServerError, match="LoRA is not enabled"):
        Adapter.read(root / "runs" / "v1" / "adapter").load(VllmServer.attached(attached))
