"""`etude export`, read back by stock Transformers, PEFT and TRL, and by Etude itself."""

import json
import math
import os
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

import etude
from etude.chat.template import ChatTemplate
from etude.cli.main import main
from etude.config.settings import ModelSettings
from etude.data.examples.reading import PromptCompletion, to_example
from etude.data.rows import Row
from etude.engines.embedded.merge import save_merged
from etude.export.conversations import for_datasets, preference_rows, sft_rows
from etude.schema.errors import (
    Ambiguous,
    CheckFailed,
    Conflict,
    Inaccessible,
    Mismatch,
    NotEnoughData,
    NotFound,
    UnknownName,
    Unsupported,
    WouldOverwrite,
)
from etude.schema.files import read_jsonl, write_jsonl
from etude.schema.queries import tool_call
from etude.schema.records import Status
from etude.schema.resources import read_resources
from etude.schema.tables import CALLS, ROLLOUTS, SPANS, TASKS
from etude.schema.version import Version
from tests.support import probe_agent
from tests.support.calls import TOOLS, used
from tests.support.projects import ProbeProject
from tests.support.records import make_call, make_rollout
from tests.support.rendering import query_of, renderer_of

TEMPLATES = {"prompt": {"template": "Sagé {question}\n"}, "system": {"template": "Be brief."}}
TOKENS = torch.tensor([[0, 5, 9, 30, 31, 1, 0, 2]])


def says(role, content):
    return {"role": role, "content": content}


FEW_SHOT = [says("system", "Use tools."), says("user", "Hi"), says("assistant", "Hello")]
ASKED = [*FEW_SHOT, says("user", "Weather in Zürich?")]
WITH_TOOLS = [*ASKED, *used("Basel", "Bern"), says("assistant", "It rains.")]
GUESSING = [*ASKED, says("assistant", "Sunny.")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    """v1 has become the champion."""
    with ProbeProject(tmp_path_factory.mktemp("export") / "project", tiny_model()) as project:
        project.set(
            resources=TEMPLATES,
            collect={"group_size": 16},
            train={"lr": 0.01, "epochs": 2},
            evaluate={"test_tasks": 30},
            tracking={"monitors": []},
        )
        project.run_all()
    # The probe's replies are one token with no end. Here they stand for whole ones.
    for file in project.root.glob("runs/v1/**/rollouts/calls.parquet"):
        CALLS.write(file, [replace(call, finish_reason="stop") for call in CALLS.read(file)])
    return project


@pytest.fixture
def copied(trained, tmp_path):
    return Path(shutil.copytree(trained.root, tmp_path / "copy"))


@pytest.fixture
def export(trained, tmp_path):
    def run(what, *flags, project=trained.root):
        out = tmp_path / "exports" / f"{what}-{len(list(tmp_path.glob('exports/*')))}"
        main(["export", what, str(out), "--project", str(project), *flags])
        return out

    return run


@pytest.fixture
def refusal(export, capsys, tmp_path):
    def run(kind, *arguments, status=2, **options):
        before = set(tmp_path.glob("exports/*"))
        with pytest.raises(SystemExit) as stop:
            export(*arguments, **options)
        assert (stop.value.code, set(tmp_path.glob("exports/*"))) == (status, before)
        assert isinstance(stop.value.__context__, kind)
        return capsys.readouterr().err

    return run


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def logprobs(model):
    return model.eval()(TOKENS).logits.log_softmax(-1)


def examples(path):
    return [to_example(Row("an export", row)) for row in read_jsonl(path)]


def turns(messages, start):
    return [
        PromptCompletion(messages[:at], message)
        for at, message in enumerate(messages)
        if at >= start and message["role"] == "assistant"
    ]


def calls_of(rollout_id, messages, tools=TOOLS, **others):
    """The model made the replies that follow the last user's message."""
    start = max(at for at, message in enumerate(messages) if message["role"] == "user")
    return [
        make_call(
            rollout_id, at, [], [], messages=t.messages, response=t.reply, tools=tools, **others
        )
        for at, t in enumerate(turns(messages, start))
    ]


def record(root, rollouts, calls, folder="runs/v1/rollouts"):
    ROLLOUTS.write(root / folder / "rollouts.parquet", (replace(r, attempts=1) for r in rollouts))
    CALLS.write(root / folder / "calls.parquet", calls)
    SPANS.write(root / folder / "spans.parquet", [])


@pytest.fixture
def with_tools(copied):
    """Three groups of a better and a worse rollout. The last has no tools."""
    booking = {"day": "2031-03-02", "people": 3}
    book = says("assistant", None) | {"tool_calls": [tool_call("1", "book", json.dumps(booking))]}
    hello = [says("user", "Hi")]
    groups = {
        "weather": (WITH_TOOLS, GUESSING, TOOLS),
        "book": ([*hello, book], [*hello, says("assistant", "No.")], TOOLS[1:]),
        "plain": ([*hello, says("assistant", "Hi \ud800")], [*hello, says("assistant", "")], None),
    }
    rollouts, calls = [], []
    for group, (better, worse, tools) in groups.items():
        for reward, messages in [(0.0, worse), (1.0, better)]:
            rollouts.append(make_rollout(name := f"{group}-{reward}", reward, group))
            calls += calls_of(name, messages, tools, trainable=False)
            calls += calls_of(name, GUESSING, None, auxiliary=True)
    record(copied, rollouts, calls)
    return copied


def test_stock_peft_and_transformers_load_the_weights_that_were_trained(
    trained, export, tiny_model
):
    base = logprobs(stock(tiny_model()))
    own = trained.files.checkpoint("v1") / "adapter"
    wanted = logprobs(PeftModel.from_pretrained(stock(tiny_model()), own))
    assert (wanted - base).abs().max() > 0.5
    adapter, merged = export("adapter", "--version", "champion"), export("merged")
    assert torch.equal(logprobs(PeftModel.from_pretrained(stock(tiny_model()), adapter)), wanted)
    torch.testing.assert_close(logprobs(stock(merged)), wanted, atol=1e-4, rtol=0)
    assert not list(merged.glob("adapter*"))
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (merged, tiny_model()))
    assert ours.apply_chat_template(ASKED) == theirs.apply_chat_template(ASKED)
    assert transformers.GenerationConfig.from_pretrained(merged).eos_token_id == ours.eos_token_id


def test_weights_come_with_the_decoding_and_the_prompts_that_were_scored(export, tiny_model):
    merged, adapter = export("merged"), export("adapter")
    for folder in (merged, adapter):
        config = transformers.GenerationConfig.from_pretrained(folder)
        assert (config.do_sample, config.max_new_tokens, config.repetition_penalty) == (False, 1, 1)
        saved = read_resources(folder)
        assert {name: {"template": saved[name].template} for name in saved} == TEMPLATES
    trained_on = renderer_of(ChatTemplate(tiny_model())).render(query_of(ASKED, tools=TOOLS)).text
    assert trained_on == transformers.AutoTokenizer.from_pretrained(merged).apply_chat_template(
        ASKED, tools=TOOLS, tokenize=False, add_generation_prompt=True
    )
    assert PeftConfig.from_pretrained(adapter).revision is None


def test_an_adapter_names_the_commit_of_a_base_from_the_hub(
    copied, export, monkeypatch, tiny_model
):
    [card] = copied.glob(
        f"history/versions/{Version.read(copied / 'runs/v1/checkpoint').id}/card.json"
    )
    values = json.loads(card.read_text())
    values["model"] |= {"path": "some/model", "revision": "5e" * 20}
    card.unlink()
    card.write_text(json.dumps(values))
    monkeypatch.setattr("etude.engines.hub.snapshot_download", lambda *_, **__: tiny_model())
    assert PeftConfig.from_pretrained(export("adapter", project=copied)).revision == "5e" * 20


def test_a_reply_that_was_cut_off_is_never_exported(copied, export):
    rewards = {"cut best": 1.0, "whole best": 1.0, "whole worst": 0.0, "cut worst": -1.0}
    calls = [
        replace(call, finish_reason="length" if name.startswith("cut") else "stop")
        for name in rewards
        for call in calls_of(name, [says("user", "Hi"), says("assistant", name)])
    ]
    record(copied, [make_rollout(name, reward) for name, reward in rewards.items()], calls)
    [best], [pair] = (examples(export(what, project=copied)) for what in ("sft", "preferences"))
    replies = [side[0].reply["content"] for side in (best.chosen, pair.chosen, pair.rejected)]
    assert replies == ["whole best", "whole best", "whole worst"]


@pytest.mark.parametrize("lora", [{"rank": 2}, None])
def test_weights_stop_at_the_end_token_that_they_were_trained_with(
    lora, project, export, tiny_model, tmp_path
):
    """As in a base model whose tokenizer was given a chat template, the settings name another."""
    base = Path(shutil.copytree(tiny_model(), tmp_path / "base"))
    for path in base.glob("*config.json"):
        if "eos_token_id" in (settings := json.loads(path.read_text())):
            path.write_text(json.dumps(settings | {"eos_token_id": 0}))
    write_jsonl(project.root / "rows.jsonl", [{"prompt": n, "completion": "a"} for n in range(8)])
    project.params.pop("data")
    project.set(task="chat", algorithm={"preset": "sft", "file": "rows.jsonl"})
    project.set(model={"path": str(base), "lora": lora}, evaluate={"val_tasks": 2, "test_tasks": 2})
    project.prepare()
    project.make("v1")
    calls = CALLS.read(project.files.rollouts("v1") / "calls.parquet")
    [trained_end] = {call.completion_ids[-1] for call in calls}
    v1, checkpoint = ("--version", "v1"), project.files.checkpoint("v1")
    merged = export("merged", *v1, project=project.root)
    other = export("adapter", *v1, project=project.root) if lora else checkpoint / "model"
    assert stock(merged).config.eos_token_id == [trained_end, 0]
    for folder in (merged, other):
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [
            trained_end,
            0,
        ]
    assert len({file.stat().st_mode for file in checkpoint.rglob("*.*") if file.is_file()}) == 1


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_every_exported_file_follows_the_umask(export, umask, mode):
    before = os.umask(umask)
    try:
        folders = [export(what, "--version", "v1") for what in ("merged", "adapter")]
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for out in folders for file in out.iterdir()} == {mode}
    assert {out.stat().st_mode & 0o777 for out in folders} == {0o777 & ~umask}


def test_a_merge_that_is_the_base_model_or_another_is_refused(refusal, monkeypatch):
    monkeypatch.setattr(PeftModel, "merge_and_unload", lambda self: self.unload(), raising=False)
    assert "base model" in refusal(CheckFailed, "merged", status=1)
    monkeypatch.undo()
    save = transformers.PreTrainedModel.save_pretrained

    def save_rounded(model, folder):
        save(model.bfloat16(), folder)

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", save_rounded)
    assert " 0.001" in refusal(CheckFailed, "merged", status=1)


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_that_peft_drops_or_that_is_for_quantized_weights_is_refused(copied, tiny_model):
    checkpoint, model = copied / "runs/v1/checkpoint", ModelSettings(path=str(tiny_model()))
    file = checkpoint / "adapter/adapter_model.safetensors"
    save_file({f"wrapped.{name}": t.clone() for name, t in load_file(file).items()}, file)
    with pytest.raises(CheckFailed, match="base model"):
        save_merged(model, copied, checkpoint, copied / "out")
    quantized = model.model_copy(update={"quantization": {"load_in_4bit": True}})
    with pytest.raises(Unsupported, match="`adapter`"):
        save_merged(quantized, copied, checkpoint, copied / "out")


def test_a_prompt_reads_back_and_needs_no_torch_nor_do_conversations(trained, tmp_path):
    script = (
        "import sys; from etude.cli.main import main; out = sys.argv[1]\n"
        "main(['export', 'prompt', out + '/prompt', '--resource', 'prompt'])\n"
        "for what in ('sft', 'preferences'): main(['export', what, f'{out}/{what}'])\n"
        "assert not {'torch', 'transformers', 'mlflow'} & sys.modules.keys()"
    )
    trained.command(sys.executable, "-c", script, str(tmp_path))
    assert (tmp_path / "prompt").read_text("utf-8") == TEMPLATES["prompt"]["template"] + "\n"


def test_sampled_rollouts_are_chosen_by_their_rewards(trained, export):
    rewards = etude.load("v1", project=trained.root).rollouts.reward
    assert 0 < sum(rewards > 0) < len(rewards) / 2
    best = examples(export("sft", "--version", "champion"))
    assert len(best) == sum(rewards > 0)
    assert all(example.chosen[0].reply["content"].isdigit() for example in best)
    assert all(example.chosen[0].messages[0]["content"].startswith("train") for example in best)
    assert len(examples(export("sft", "--min-reward", "0"))) == len(rewards)
    pairs = examples(export("preferences"))
    assert [pair.chosen for pair in sorted(pairs, key=str)] == sorted(
        (e.chosen for e in best), key=str
    )
    assert not any(pair.rejected[0].reply["content"].isdigit() for pair in pairs)


def test_the_exports_read_back_with_the_turns_that_the_model_said(with_tools, export):
    weather, book, plain = examples(export("sft", project=with_tools))
    assert (weather.chosen, weather.tools) == (turns(WITH_TOOLS, len(ASKED)), TOOLS)
    assert (book.tools, plain.tools, plain.chosen[0].reply["content"]) == (TOOLS[1:], [], "Hi ?")
    pair, *_ = examples(export("preferences", project=with_tools))
    assert (pair.chosen, pair.tools) == (weather.chosen, TOOLS)
    assert pair.rejected == turns(GUESSING, len(ASKED))


def test_only_sound_training_rollouts_of_every_round_are_exported(copied, export, refusal):
    held_out = next(TASKS.read(copied / "runs/_tasks/test.parquet")).task_id
    rollouts = [
        make_rollout("good", 1.0),
        make_rollout("asked otherwise", 0.0),
        make_rollout("failed", 1.0, "b", Status.FAILED),
        make_rollout("unscored", None, "c"),
        make_rollout("validation", 1.0, "d", split="val"),
        make_rollout("now held out", 1.0, held_out),
    ]
    calls = [
        call
        for name in (rollout.rollout_id for rollout in rollouts)
        for call in calls_of(name, [says("user", name), says("assistant", name)])
    ]
    record(copied, rollouts, calls)
    # With its history rewritten, its first reply is in two conversations and must count once.
    first, second = calls_of("later", WITH_TOOLS)
    again = replace(first, response=GUESSING[-1])
    record(
        copied, [make_rollout("later", 1.0)], [first, again, second], "runs/v1/rounds/1/rollouts"
    )
    replies = [t.reply for e in examples(export("sft", project=copied)) for t in e.chosen]
    assert replies == [says("assistant", "good"), first.response, again.response, second.response]
    assert "collect.group_size" in refusal(NotEnoughData, "preferences", project=copied)


@pytest.mark.parametrize("what", ["sft", "preferences"])
def test_trl_takes_a_step_on_the_export_as_it_is(what, with_tools, export, tiny_model, tmp_path):
    import datasets
    import trl

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|pad|>"
    )
    templates = Path(find_spec("trl").origin).with_name("chat_templates")
    tokenizer.chat_template = (templates / "qwen2_5.jinja").read_text()
    config = transformers.AutoConfig.from_pretrained(tiny_model(), vocab_size=len(tokenizer))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    file = export(what, project=with_tools)
    data = datasets.load_dataset("json", data_files=str(file), cache_dir=str(tmp_path / "cache"))
    kind, settings = {
        "sft": (trl.SFTTrainer, trl.SFTConfig),
        "preferences": (trl.DPOTrainer, trl.DPOConfig),
    }[what]
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    small = {"max_steps": 1, "max_length": None, "use_cpu": True, "bf16": False}
    trainer = kind(
        model=str(tmp_path / "model"),
        args=settings(str(tmp_path / "trl"), learning_rate=0.01, **quiet, **small),
        train_dataset=data["train"],
        processing_class=tokenizer,
    )
    assert math.isfinite(trainer.train().training_loss)
    assert not torch.equal(logprobs(trainer.model), logprobs(stock(tmp_path / "model")))
    weather, book, plain = (
        tokenizer.decode(row.get("input_ids") or row["prompt_ids"] + row["chosen_ids"])
        for row in trainer.train_dataset
    )
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Basel"}}' in weather
    assert "Rain in Bern" in weather and weather.endswith("It rains.<|im_end|>\n")
    assert all(json.dumps(tool) in weather for tool in TOOLS)
    assert '"arguments": {"day": "2031-03-02", "people": 3}' in book
    assert "<tools>" not in plain


def test_datasets_changes_no_date_and_meets_every_shape_early(tmp_path):
    import datasets

    def load(rows):
        write_jsonl(file := tmp_path / f"{len(rows)}.jsonl", for_datasets(rows))
        options = {"data_files": str(file), "cache_dir": str(tmp_path), "chunksize": 2000}
        return datasets.load_dataset("json", **options)["train"]

    def booking(day):
        call = tool_call("1", "book", json.dumps({"day": day}))
        return calls_of("r", [ASKED[-1], says("assistant", None) | {"tool_calls": [call]}])

    for row in load(preference_rows(booking("2031-03-02"), booking("2031-03-03")) * 2):
        assert row["chosen"][0]["tool_calls"][0]["function"]["arguments"] == {"day": "2031-03-02"}
    plain = sft_rows(calls_of("r", GUESSING[-2:], None))
    assert len(load(plain * 100 + sft_rows(calls_of("r", WITH_TOOLS)))) == 101


def test_a_files_examples_and_full_weights(project, export, refusal):
    rows = [
        {"prompt": [says("user", f"q {n}")], "chosen": f"{n}", "rejected": "no"} for n in range(12)
    ]
    write_jsonl(project.root / "pairs.jsonl", rows)
    project.params.pop("data")
    project.set(
        task="chat", model={"lora": None}, algorithm={"preset": "dpo", "file": "pairs.jsonl"}
    )
    project.set(evaluate={"val_tasks": 2, "test_tasks": 2}, train={"online_steps": 2})
    project.prepare()
    project.make("v1")
    assert "`--version v" in refusal(NotFound, "sft", project=project.root)
    v1 = {"project": project.root}
    wanted = [to_example(Row("a task", t.fields)) for t in TASKS.read(project.files.tasks("train"))]
    assert (len(wanted), examples(export("preferences", "--version", "v1", **v1))) == (8, wanted)
    found = examples(export("sft", "--version", "v1", **v1))
    assert [example.chosen for example in found] == [example.chosen for example in wanted]
    assert "--min-reward" in refusal(Conflict, "sft", "--version", "v1", "--min-reward", "1", **v1)
    assert "`merged`" in refusal(Unsupported, "adapter", "--version", "v1", **v1)
    assert "`resources`" in refusal(NotFound, "prompt", "--version", "v1", **v1)
    merged, own = export("merged", "--version", "v1", **v1), project.files.checkpoint("v1")
    assert torch.equal(logprobs(stock(merged)), logprobs(stock(own / "model")))


def test_a_tune_folder_of_an_endpoint_has_conversations_and_no_weights(
    served, export, refusal, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    short = {"max_tokens": 1}
    folder = etude.tune(
        probe_agent.solve,
        train=[{"question": f"q {number}"} for number in range(10)],
        model=served,
        algorithm="baseline",
        steps=1,
        monitor="none",
        config={"collect": {"tasks": 2, "group_size": 2, **short}, "evaluate": short},
    ).folder
    v1 = ("--version", "v1")
    assert "collect.max_tokens" in refusal(
        NotEnoughData, "sft", *v1, "--min-reward", "0", project=folder
    )
    file = folder / "runs/v1/rollouts/calls.parquet"
    CALLS.write(file, [replace(call, finish_reason="stop") for call in CALLS.read(file)])
    assert len(examples(export("sft", *v1, "--min-reward", "0", project=folder))) == 4
    for what in ("adapter", "merged"):
        assert "`prompt`" in refusal(Unsupported, what, *v1, project=folder)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (["prompt"], Ambiguous, "prompt, system"),
        (["prompt", "--resource", "promt"], UnknownName, "'prompt'"),
        (["adapter", "--version", "v11"], UnknownName, "'v1'"),
        (["adapter", "--min-reward", "1"], Conflict, "`sft` and `preferences`"),
        (["sft", "--version", "v0"], NotFound, ": v1."),
        (["sft", "--version", "test"], UnknownName, "'test'"),
        (["sft", "--min-reward", "2"], NotEnoughData, "--min-reward"),
        (["preferences", "--min-reward", "2"], NotEnoughData, " 2 "),
    ],
)
def test_bad_input_has_one_message(refusal, arguments, kind, message):
    assert message in refusal(kind, *arguments)


def test_nothing_is_replaced_and_changed_weights_stay_in(copied, refusal, capsys, tmp_path):
    (taken := tmp_path / "taken").write_text("mine")
    for out, kind in [(taken, WouldOverwrite), (taken / "under", Inaccessible)]:
        with pytest.raises(SystemExit, match="2") as stop:
            main(["export", "sft", str(out), "--project", str(copied)])
        assert isinstance(stop.value.__context__, kind)
        assert (str(out) in capsys.readouterr().err, taken.read_text()) == (True, "mine")
    (copied / "runs/v1/checkpoint/adapter/adapter_model.safetensors").write_bytes(b"")
    changed = refusal(Mismatch, "adapter", "--version", "v1", project=copied)
    assert "`dvc checkout`" in changed
    assert "--project" in refusal(NotFound, "adapter", project=tmp_path)
