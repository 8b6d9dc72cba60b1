"""`etude export --format gguf`, by llama.cpp's converter and under its server."""

import logging
import os
import shlex
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import pytest
import torch
import transformers

from etude.cli.main import _parser, main
from etude.export.gguf_file import CONVERTER, find_converter, usage_metadata
from etude.schema.errors import CheckFailed, Conflict, NotInstalled
from etude.schema.files import write_jsonl
from etude.schema.sampling import Decoding
from tests.support.calls import TOOLS, used
from tests.support.chat_templates import chat_template
from tests.support.projects import REPOSITORY, ProbeProject
from tests.support.serving import eventually

# The tokenizer's, and one that only the model's settings name.
ENDS = [2, 10]
ASKED = [{"role": "user", "content": 'Is Zürich "wet" <today>?'}]
RULE = {"role": "system", "content": "Be brief."}
REQUESTS = [
    *({"messages": [{"role": "user", "content": f"What is {n} plus {n}?"}]} for n in range(12)),
    {"messages": [RULE, *ASKED, {"role": "assistant", "content": "No."}, *ASKED]},
    {"messages": ASKED, "tools": TOOLS},
    {"messages": [RULE, *ASKED, *used("Basel", "Bern")], "tools": TOOLS},
]


@pytest.fixture(scope="module")
def llama_cpp():
    folder = Path(os.environ.get("ETUDE_TEST_LLAMA_CPP", REPOSITORY / ".venv/llama.cpp"))
    if not (folder / "bin/llama-server").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make llama-cpp` has not been run")
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An adapter on a tiny model. The converter takes only tokenizers that it knows."""
    base, tokenizer = tmp_path_factory.mktemp("base"), chat_template("smollm2").tokenizer
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    config = transformers.LlamaConfig(**sizes, initializer_range=0.2, eos_token_id=ENDS)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    head = model.lm_head.weight.data
    head[ENDS] = 3 * torch.stack([head[2], -head[2]])  # so that replies end at each
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)
    with ProbeProject(tmp_path_factory.mktemp("gguf") / "project", base) as project:
        rows = [{"prompt": f"{n}", "completion": "a"} for n in range(8)]
        write_jsonl(project.root / "rows.jsonl", rows)
        project.params.pop("data")
        project.set(task="chat", algorithm={"preset": "sft", "file": "rows.jsonl"})
        project.set(evaluate={"val_tasks": 2, "test_tasks": 2, "max_tokens": 8})
        project.set(train={"lr": 0.005}, tracking={"monitors": []})
        project.prepare()
        project.make("v1")
    return project


def export(project, out, *flags):
    main(["export", *map(str, [*flags, "--version", "v1", out, "--project", project.root])])


@contextmanager
def llama_server(program, flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    local = ["--host", "127.0.0.1", "--port", str(port), "--offline", "--threads", "1"]
    options = {"base_url": f"http://127.0.0.1:{port}/v1", "trust_env": False, "timeout": 60}
    with subprocess.Popen([program, *flags, *local]) as server, httpx2.Client(**options) as client:

        def is_ready():
            assert server.poll() is None
            with suppress(httpx2.TransportError):
                return client.get("/health").is_success

        try:
            eventually(is_ready)
            yield client
        finally:
            server.kill()


def gist(completion, request):
    [choice], usage = completion["choices"], completion["usage"]
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    text = choice["message"]["content"]
    # llama.cpp's parser of tool calls drops the space before a reply.
    return text.lstrip() if "tools" in request else text, choice["finish_reason"], counts


def test_llama_server_replies_as_etude_serve_does(llama_cpp, trained, tmp_path, caplog):
    caplog.set_level(logging.INFO, "etude")
    out = tmp_path / "a {folder}" / "model.gguf"
    export(trained, out, "--format", "gguf", "--converter", llama_cpp)
    assert list(out.parent.iterdir()) == [out]
    [advice] = [line for line in caplog.text.splitlines() if line.startswith("llama-server")]
    program, *flags = shlex.split(advice)
    with llama_server(llama_cpp / "bin" / program, flags) as client:
        theirs = [client.post("/chat/completions", json=body).json() for body in REQUESTS]
    with (
        trained.serving("--version", "v1") as url,
        httpx2.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        bodies = [body | {"return_token_ids": True} for body in REQUESTS]
        ours = [client.post("/chat/completions", json=body).json() for body in bodies]
    assert list(map(gist, theirs, REQUESTS)) == list(map(gist, ours, REQUESTS))
    assert {each["choices"][0]["token_ids"][-1] for each in ours} > set(ENDS)

    base = transformers.AutoModelForCausalLM.from_pretrained(trained.params["model"]["path"])

    def is_the_bases_too(completion):
        reply = completion["choices"][0]["token_ids"]
        ids = torch.tensor([completion["prompt_token_ids"] + reply[:-1]])
        return base(ids, logits_to_keep=len(reply)).logits[0].argmax(-1).tolist() == reply

    assert not all(map(is_the_bases_too, ours))


def test_a_converter_that_fails_is_quoted_and_leaves_nothing(trained, tmp_path, capsys):
    (script := tmp_path / CONVERTER).write_text("raise SystemExit('Model X is not supported')")
    with pytest.raises(SystemExit, match="1") as stop:
        export(trained, tmp_path / "out.gguf", "--format", "gguf", "--converter", script)
    assert isinstance(stop.value.__context__, CheckFailed)
    assert "Model X is not supported" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [script]


@pytest.mark.parametrize(
    ("flags", "kind", "fact"),
    [
        (["--format", "gguf"], NotInstalled, "not on the PATH"),
        (["--format", "gguf", "--converter", "nowhere"], NotInstalled, "not at nowhere"),
        (["adapter", "--format", "gguf"], Conflict, "merged model"),
        (["merged", "--converter", "."], Conflict, "--format gguf"),
    ],
)
def test_refusals_come_before_the_merge(flags, kind, fact, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("etude.engines.embedded.merge.save_merged", None)
    with pytest.raises(SystemExit, match="2") as stop:
        export(trained, tmp_path / "out.gguf", *flags)
    assert isinstance(stop.value.__context__, kind)
    assert (fact in capsys.readouterr().err, list(tmp_path.iterdir())) == (True, [])


def test_the_converter_is_found_in_a_checkout_an_environment_or_on_the_path(tmp_path, monkeypatch):
    (script := tmp_path / "bin" / CONVERTER).parent.mkdir()
    script.touch()
    monkeypatch.setenv("PATH", str(script.parent))
    assert {find_converter(given) for given in (script, script.parent, tmp_path, None)} == {script}


def test_the_word_merged_may_be_left_out():
    for line in ("merged --format gguf out", "--format gguf out", "out --format=gguf"):
        options = _parser().parse_args(["export", *line.split()])
        assert (options.what, options.format, options.out) == ("merged", "gguf", Path("out"))


def test_end_tokens_that_the_file_has_no_place_for_are_named(caplog):
    metadata = usage_metadata(chat_template("smollm2"), None, [2, 8, 9, 10], Decoding(0, 1, 8))
    assert [value for key, value in metadata.items() if key.endswith("_id")] == [2, 8, 9]
    assert "<issue_closed>" in caplog.text
