"""Several versions on the embedded engine at once, each against stock PEFT and Transformers."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_hook

from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.embedded import adapters
from etude.engines.embedded.weights import save_new_adapter
from etude.engines.pool import ModelPool
from etude.gateway.apis.base import parse
from etude.gateway.apis.chat import ChatRequest
from etude.schema.errors import Damaged, OutOfMemory
from etude.schema.sampling import Decoding
from etude.schema.version import seal
from tests.engines.test_sampler import related_prompts
from tests.support.calls import HELLO
from tests.support.constrained import REQUESTS, calls_of
from tests.support.models import END, ON_TREE, PLAIN
from tests.support.processes import wait_until
from tests.support.reference import recorded_logprobs, reply_logits, reply_logprobs, stock_model

PROMPT = [2, 3, 4, 5]
TENSORS = "adapter/adapter_model.safetensors"
# So that a reply has all its tokens.
ENDLESS = Decoding(1, 1, 1).controls._replace(logit_bias=((END, -100.0),))


class Versions:
    """A pool, and checkpoints of one base model that PEFT has made."""

    def __init__(self, base, folder, **settings):
        self.base, self.folder, self.pool = base, folder, ModelPool(folder)
        self.settings = {"path": str(base), "device": "cpu", "max_model_len": 512} | settings
        self._numbers = count(1)

    def new(self, rank=4, targets="all-linear", size=0.05, **options):
        torch.manual_seed(number := next(self._numbers))
        config = LoraConfig(r=rank, lora_alpha=6, target_modules=targets, **options)
        model = get_peft_model(stock_model(self.base), config)
        for name, parameter in model.named_parameters():
            if "lora_" in name and "_B" in name:
                parameter.data.normal_(0, 1).mul_(size)
        checkpoint = self.folder / f"v{number}"
        model.save_pretrained(checkpoint / "adapter", save_embedding_layers=False)
        return sealed(checkpoint)

    def full(self):
        checkpoint = self.folder / f"v{next(self._numbers)}"
        merged = stock_model(self.base, self.new()).merge_and_unload()
        merged.save_pretrained(checkpoint / "model")
        return sealed(checkpoint)

    def open(self, checkpoint, cache_mb=1, **settings):
        model = ModelSettings(**self.settings | settings)
        sampler = SamplerSettings.of(cache_mb=cache_mb)
        return self.pool.open(model, sampler, Decoding(1, 1, 40), checkpoint)

    @torch.no_grad()
    def error(self, checkpoint, prompt, completion):
        """The largest distance of its log-probabilities from the checkpoint's."""
        expected = reply_logprobs(stock_model(self.base, checkpoint), prompt, completion.token_ids)
        return float((expected - torch.tensor(completion.logprobs)).abs().max())

    def check(self, checkpoint, model):
        completion = model.sampler.submit(PROMPT, Decoding(1, 1, 6)).result(60)
        assert self.error(checkpoint, PROMPT, completion) < 1e-4


def sealed(checkpoint):
    seal(checkpoint, base_model="base", base_revision="0", parent=None, step=0, cursor=0)
    return checkpoint


@pytest.fixture
def versions(tiny_model, tmp_path):
    return Versions(tiny_model(), tmp_path)


def together(calls):
    """The futures of (model, prompt, decoding) calls that reach a shared sampler in one step."""
    held, submitted = threading.Event(), threading.Event()
    calls[0][0].sampler.submit([9], Decoding(1, 1, 1), lambda _: held.set() or submitted.wait(60))
    held.wait(60)
    futures = [model.sampler.submit(prompt, decoding) for model, prompt, decoding in calls]
    submitted.set()
    return futures


@contextmanager
def watching_passes():
    """Each pass's embedding layer, thread and number of tokens."""
    passes = []

    def note(layer, inputs, _):
        if isinstance(layer, torch.nn.Embedding):
            passes.append((layer, threading.get_ident(), inputs[0].numel()))

    with register_module_forward_hook(note):
        yield passes


def is_one_engine(*models):
    return len({id(getattr(m.sampler, "sampler", m.sampler)) for m in models}) == 1


@pytest.mark.parametrize("architecture", ON_TREE)
def test_each_version_in_a_mixed_batch_is_itself(tiny_model, tmp_path, architecture):
    versions = Versions(tiny_model(architecture), tmp_path)
    few = versions.new(2, ["q_proj", "down_proj"]), versions.new(7, ["v_proj", "q_proj"])
    checkpoints = [few[0], None, versions.new(), few[1]]
    # All are asked the same, so any node that they shared would show.
    prompts, decodings = related_prompts(0, 6), [Decoding(1, 1, 8), Decoding(0, 1, 8)]
    with ExitStack() as stack:
        models = [stack.enter_context(versions.open(each)) for each in checkpoints]
        assert is_one_engine(*models)
        calls = [(model, p, d) for p in prompts for d in decodings for model in models]
        completions = [future.result(60) for future in together(calls)]
    stock = [stock_model(versions.base, each) for each in checkpoints]
    for (model, prompt, decoding), completion in zip(calls, completions, strict=True):
        reply, own = completion.token_ids, stock[models.index(model)]
        if decoding.temperature == 0:
            assert reply == reply_logits(own, prompt, reply).argmax(-1).tolist()
            continue
        for other in stock:
            expected = reply_logprobs(other, prompt, reply).tolist()
            assert (completion.logprobs == pytest.approx(expected, abs=1e-4)) == (other is own)


def test_a_mixed_batch_is_one_pass_of_one_model_and_each_has_its_own_prefixes(versions):
    with ExitStack() as stack:
        checkpoints = versions.new(), versions.new(8), None
        models = [stack.enter_context(versions.open(each)) for each in checkpoints]
        with watching_passes() as passes:
            for _ in range(2):
                calls = [(m, PROMPT, Decoding(0, 1, 4, controls=ENDLESS)) for m in models * 2]
                for future in together(calls):
                    future.result(60)
        assert len({(layer, thread) for layer, thread, _ in passes}) == 1
    # The first is the call that held the sampler. The repeats were cached.
    assert [size for *_, size in passes] == [1, 3 * len(PROMPT), 3, 3, 3]


def test_grammars_and_penalties_hold_in_a_mixed_batch(byte_model, tmp_path):
    versions = Versions(byte_model(), tmp_path, max_model_len=2048)
    checkpoints = versions.new(), versions.new(2, ["o_proj"]), None
    queries = [parse(ChatRequest, {"messages": HELLO} | r).queries()[0] for r in REQUESTS]

    async def ask(model):
        return await asyncio.gather(*(model.begin(q, n, None).reply for n, q in enumerate(queries)))

    async def ask_all(models):
        return await asyncio.gather(*map(ask, models))

    with ExitStack() as stack:
        models = [stack.enter_context(versions.open(each, cache_mb=16)) for each in checkpoints]
        replies = asyncio.run(ask_all(models))
    for checkpoint, model, own in zip(checkpoints, models, replies, strict=True):
        stock = stock_model(versions.base, checkpoint)
        assert sum(sum(reply.forced) for reply in own) > 0
        for call in calls_of(own):
            expected, _ = recorded_logprobs(stock, model.chat.tokenizer, call)
            assert call.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert len({model.weights_id for model in models}) == 3


def test_a_reply_goes_on_while_versions_come_and_the_merged_ones_go(versions):
    oldest, own, other = versions.new(), versions.new(3, ["k_proj", "up_proj"]), versions.new(8)
    with ExitStack() as first, ExitStack() as last, ThreadPoolExecutor(1) as thread:
        first.enter_context(versions.open(oldest))
        with versions.open(own) as model:
            script = {
                2: lambda: last.enter_context(versions.open(other)),
                4: first.close,
                6: last.close,
                8: lambda: last.enter_context(versions.open(None)),
            }
            heard, changes = count(1), []

            def listener(_):
                if change := script.get(next(heard)):
                    changes.append(thread.submit(change))
                    wait_until(lambda: model.sampler.sampler._changes)

            decoding = Decoding(1, 1, 12, controls=ENDLESS)
            completion = model.sampler.submit(PROMPT, decoding, listener).result(60)
            *_, base = (change.result(60) for change in changes)
        assert len(changes) == len(script)
        versions.check(None, base)
    logits = reply_logits(stock_model(versions.base, own), PROMPT, completion.token_ids)
    logits[:, END] -= 100
    expected = logits.log_softmax(-1)[range(12), completion.token_ids]
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_closed_version_fails_its_own_calls_only(versions):
    with versions.open(kept := versions.new()) as model, ThreadPoolExecutor(1) as thread:
        stack, closed = ExitStack(), []
        dropped = stack.enter_context(versions.open(versions.new()))

        def close(_):
            closed.append(thread.submit(stack.close))
            wait_until(lambda: model.sampler.sampler._changes)

        running = dropped.sampler.submit(PROMPT, Decoding(1, 1, 9, controls=ENDLESS), close)
        assert "closed" in str(running.exception(60))
        closed[0].result(60)
        assert "closed" in str(dropped.sampler.submit(PROMPT, Decoding(1, 1, 9)).exception(60))
        versions.check(kept, model)


def test_promotions_leave_nothing_behind_and_the_last_close_frees_the_model(versions, monkeypatch):
    checkpoints, tensors, read = [versions.new(rank) for rank in (2, 4, 8)], [], adapters._read

    def noting(*arguments):
        adapter = read(*arguments)
        tensors.append(weakref.ref(next(iter(adapter.values())).up))
        return adapter

    monkeypatch.setattr(adapters, "_read", noting)
    champion, threads = ExitStack(), threading.active_count()
    for checkpoint in checkpoints * 10:
        last, champion = champion, ExitStack()
        model = champion.enter_context(versions.open(checkpoint))
        last.close()
    with champion:
        versions.check(checkpoint, model)
        used = weakref.WeakSet()
        with register_module_forward_hook(lambda layer, *_: used.add(layer)):
            model.sampler.submit([7], Decoding(1, 1, 1)).result(60)
        used = weakref.WeakSet(layer for layer in used if isinstance(layer, torch.nn.Linear))
        gc.collect()
        assert sum(tensor() is not None for tensor in tensors) == 1
        # The one that is left is merged.
        assert used and not any(layer._forward_hooks for layer in used)
    gc.collect()
    assert not used
    assert threading.active_count() <= threads + 1  # the watcher of the cores stays


@pytest.mark.parametrize("size", [float("nan"), 1e6])
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("bfloat16", 0.2)])
def test_a_diverged_version_harms_no_other_though_it_came_first(versions, size, dtype, limit):
    versions.settings["dtype"], own = dtype, versions.new()
    with ExitStack() as first:
        diverged = first.enter_context(versions.open(versions.new(size=size)))
        with versions.open(own) as model:
            calls = [(m, PROMPT, Decoding(1, 1, 6)) for m in (model, diverged)]
            good, bad = together(calls)
            assert versions.error(own, PROMPT, good.result(60)) < limit
            assert size == 1e6 or isinstance(bad.exception(60), FloatingPointError)
            first.close()
            later = model.sampler.submit([8, 7], Decoding(1, 1, 6)).result(60)
            assert versions.error(own, [8, 7], later) < limit


def test_a_failure_to_load_leaves_the_others_answering(versions, monkeypatch):
    missing, cut, misfit, unsealed = (versions.new() for _ in range(4))
    (missing / TENSORS).unlink()
    (cut / TENSORS).write_bytes((cut / TENSORS).read_bytes()[:-9])
    save_file({k: t[1:].clone() for k, t in load_file(misfit / TENSORS).items()}, misfit / TENSORS)
    (unsealed / "version.json").unlink()
    with versions.open(own := versions.new()) as model:
        for checkpoint in (missing, cut, misfit, unsealed):
            with pytest.raises(Damaged, match=checkpoint.name), versions.open(checkpoint):
                pass
        with monkeypatch.context() as patch:
            patch.setattr(adapters, "_minus", lambda *_: torch.empty(2**60, dtype=torch.uint8))
            with pytest.raises(OutOfMemory, match="adapter"), versions.open(None):
                pass
        versions.check(own, model)
    assert model.sampler.is_lost


def test_no_version_joins_a_sampler_that_has_stopped(versions):
    with versions.open(None) as lost:
        failed = lost.sampler.submit(PROMPT, Decoding(1, 1, 4), lambda _: 1 / 0)
        assert isinstance(failed.exception(60), ZeroDivisionError)
        with versions.open(own := versions.new()) as model:
            versions.check(own, model)


def test_only_what_can_share_an_engine_does(versions):
    save_new_adapter(ModelSettings(**versions.settings), versions.base, 0, versions.folder / "v0")
    cases = [
        (sealed(versions.folder / "v0"), {}, True),
        (versions.new(8), {"lora": {"rank": 8}, "enable_thinking": False}, True),
        (versions.new(), {"cache_mb": 2}, False),
        (versions.new(), {"max_model_len": 99}, False),
        (versions.full(), {}, False),
        (versions.new(use_dora=True), {}, False),
        (versions.new(use_rslora=True), {}, False),
        (versions.new(targets=["lm_head", "q_proj"]), {}, False),
        (versions.new(targets=["embed_tokens"]), {}, False),
    ]
    with versions.open(own := versions.new()) as first:
        for checkpoint, settings, shares in cases:
            model = ModelSettings(**versions.settings)
            assert versions.pool.has_room_for(model, SamplerSettings.of(), checkpoint)
            with versions.open(checkpoint, **settings) as second:
                assert is_one_engine(first, second) == shares
                versions.check(checkpoint, second)
        versions.check(own, first)


@pytest.mark.parametrize("architecture", PLAIN)
def test_models_off_the_tree_have_an_engine_each(tiny_model, tmp_path, architecture):
    versions = Versions(tiny_model(architecture), tmp_path)
    one, other = versions.new(), versions.new(2, ["q_proj"])
    with versions.open(one) as first, versions.open(other) as second:
        versions.check(one, first)
        versions.check(other, second)


def test_an_endpoint_always_has_room(tmp_path):
    pool, model = ModelPool(tmp_path), ModelSettings(path="theirs", lora=None)
    sampler = SamplerSettings.of(name="openai", base_url="http://127.0.0.1:9/v1", model="theirs")
    with pool.open(model, sampler, Decoding(1, 1, 4), None) as opened:
        assert opened.name == "theirs"
        assert pool.has_room_for(model, sampler, None)
        assert pool.has_room_for(model, SamplerSettings.of(name="vllm"), None)
