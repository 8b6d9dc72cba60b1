"""Several versions on a server that is attached to."""

import json
from contextlib import ExitStack

import pytest

from etude.config.components import SamplerSettings
from etude.engines.pool import ModelPool
from etude.engines.vllm import engine
from etude.engines.vllm.server import Adapter
from etude.schema.sampling import Decoding
from tests.engines.vllm.http_server import answering, event
from tests.engines.vllm.tape import KEY, Tape
from tests.engines.vllm.test_exchanges import adapters_on, expected, sample

DECODING = Decoding(1, 1, max_tokens=4, seed=1)


def test_a_pool_says_to_a_real_server_what_a_stage_does(model, root, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", KEY)
    tape, pool = Tape("each_version_is_sampled_with_its_own_adapter", root), ModelPool(root)
    with answering(tape.answer) as server:
        key = "${oc.env:SERVER_KEY}"
        attached = SamplerSettings.of(name="vllm", base_url=server.base_url, api_key=key)
        for checkpoint in (root / "runs" / name for name in ("v1", "v2")):
            with pool.open(model, attached, DECODING, checkpoint) as policy:
                completion, _ = sample(policy.sampler, DECODING)
            assert completion.logprobs == expected(root, checkpoint, completion)
        assert adapters_on(attached) == []
    tape.check()


@pytest.fixture
def server(monkeypatch):
    """Settings that attach to a server which only keeps adapters, and those by their names."""
    loaded = {}

    def answer(request, _):
        body = request["body"]
        if request["path"] == "/v1/models":
            cards = [{"id": name, "root": path, "parent": "etude"} for name, path in loaded.items()]
            return 200, [json.dumps({"data": cards})]
        if request["path"] == "/v1/load_lora_adapter":
            loaded[body["lora_name"]] = body["lora_path"]
        elif request["path"] == "/v1/unload_lora_adapter":
            del loaded[body["lora_name"]]
        return 200, [event([3])]

    monkeypatch.setattr(engine, "check_sampling", lambda *_: "etude")
    with answering(answer) as running:
        yield SamplerSettings.of(name="vllm", base_url=running.base_url), loaded


def test_a_canarys_sweep_spares_the_champion(model, root, server):
    (attached, loaded), pool = server, ModelPool(root)
    checkpoints = [root / "runs" / name for name in ("v1", "v2")]
    v1, v2 = (Adapter.read(each / "adapter").name for each in checkpoints)
    with ExitStack() as champion:
        champion.enter_context(pool.open(model, attached, DECODING, checkpoints[0]))
        loaded["etude-left-by-a-killed-stage"] = str(root / "runs" / "v0")
        assert pool.has_room_for(model, attached, checkpoints[1])
        with pool.open(model, attached, DECODING, checkpoints[1]):
            assert list(loaded) == [v1, v2]
            champion.close()
            assert list(loaded) == [v2]
    assert loaded == {}
