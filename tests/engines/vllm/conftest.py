import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.vllm.launch import started
from etude.engines.vllm.settings import arguments
from tests.engines.vllm.http_server import answering
from tests.engines.vllm.tape import KEY, Tape


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    from tests.engines.vllm.small_model import save_project

    save_project(folder := tmp_path_factory.mktemp("vllm").resolve())
    return folder


@pytest.fixture(scope="session")
def model():
    return ModelSettings(path="base", device="cpu", max_model_len=512, lora={"rank": 4})


@pytest.fixture(scope="session")
def real_vllm():
    """The Python that has it, if `make test-vllm` runs the tests."""
    if not (python := os.environ.get("ETUDE_TEST_VLLM")):
        yield None
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        patch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        yield python


@pytest.fixture(scope="module")
def real_server(real_vllm, root, model):
    """A function from a kind to its server: `fit` is as Etude starts it, and `stock` is not."""
    servers, settings = {}, SamplerSettings.of(name="vllm")

    def get(kind):
        if real_vllm and kind not in servers:
            line = arguments(model, settings, root / "base", 4 if kind == "fit" else None, False)
            if kind == "stock":
                line += ["--logprobs-mode", "raw_logprobs", "--generation-config", "auto"]
            [servers[kind]] = stack.enter_context(started(Path(real_vllm), line, [[]], settings))
        return servers.get(kind)

    with ExitStack() as stack:
        yield get


@pytest.fixture
def tape(request, real_server, root):
    tape = Tape(request.node.originalname.removeprefix("test_"), root, real_server(kind(request)))
    yield tape
    tape.check()
    if os.environ.get("ETUDE_TEST_RECORD"):
        tape.save()


def kind(request):
    return "stock" if "stock_server" in request.node.name else "fit"


@pytest.fixture
def attached(tape, monkeypatch):
    """Settings that attach to the tape."""
    monkeypatch.setenv("SERVER_KEY", KEY)
    with answering(tape.answer) as server:
        key = "${oc.env:SERVER_KEY}"
        yield SamplerSettings.of(name="vllm", base_url=server.base_url, api_key=key, max_retries=0)
