"""Invariant 2: speed never changes the gradient."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from etude.algorithms.base import TrainingSignal
from etude.config.components import AlgorithmSettings, TrainerSettings
from etude.config.settings import ModelSettings, TrainSettings
from etude.engines.embedded import block_attention, kernels, llama, recompute, scoring
from etude.engines.embedded.attention import why_tree_unsupported
from etude.engines.embedded.block_attention import BlockSize
from etude.engines.embedded.trainer import EmbeddedTrainer
from etude.engines.embedded.weights import load_weights, with_new_adapter
from etude.schema.errors import Diverged
from etude.training.learner import minibatches
from etude.training.samples import merge_calls
from tests.support.models import ON_TREE, PLAIN, TOKENS
from tests.support.records import make_call, make_rollout
from tests.support.reference import grpo_loss, reply_logits, reply_logprobs, stock_model


def moved_checkpoint(settings, checkpoint):
    """Weights some way from the base model's, so that the KL term and all of LoRA matter."""
    weights = load_weights(settings, Path())
    if settings.lora:
        weights = with_new_adapter(weights, seed=0)
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in weights.trainable().values():
            parameter += 0.01 * torch.randn_like(parameter)
    weights.save(checkpoint)


def random_episodes(rng, model, top_p=1.0):
    """Groups that share a system prompt and a question, branch, and sometimes edit history."""

    def text(most):
        return rng.choices(range(len(TOKENS)), k=rng.randint(1, most))

    system = text(8)
    for group in range(3):
        question = system + text(6)
        for member in range(rng.randint(2, 4)):
            rollout = make_rollout(f"{group}-{member}", group=str(group))
            history, calls = question, []
            for index in range(rng.randint(1, 3)):
                with torch.no_grad():
                    reply = likely_reply(rng, model, history)
                    temperature = rng.choice([0.7, 1.0])
                    exact = reply_logprobs(model, history, reply, temperature, top_p).tolist()
                # Stale by enough that some ratios are clipped on each side.
                stale = [value + rng.uniform(-0.5, 0.5) for value in exact]
                options = {"logprobs": stale, "temperature": temperature, "top_p": top_p}
                calls.append(make_call(rollout.rollout_id, index, history, reply, **options))
                history = (history[1:] if rng.random() < 0.25 else history + reply) + text(4)
            yield rollout, calls, 0.0 if group == 2 else rng.uniform(-2, 2)


def likely_reply(rng, model, prompt):
    """From each step's two likeliest tokens, so that replies share their starts."""
    reply = []
    for _ in range(rng.randint(1, 4)):
        logits = reply_logits(model, prompt + reply, [0])[0]
        reply.append(rng.choice(logits.topk(2).indices.tolist()))
    return reply


def assert_plain_gradient(
    folder, checkpoint, seed, *, lora, budget, top_p=1.0, device="cpu", **loss
):
    settings = ModelSettings(path=str(folder), device=device, dtype="float32", lora=lora)
    moved_checkpoint(settings, checkpoint)
    plain = stock_model(folder, checkpoint, attn_implementation="eager")
    episodes = list(random_episodes(random.Random(seed), plain, top_p))
    calls = [(call, advantage) for _, made, advantage in episodes if advantage for call in made]
    expected_loss = grpo_loss(plain, stock_model(folder), calls, **loss)
    expected_loss.backward()

    trainer = EmbeddedTrainer(
        settings,
        AlgorithmSettings.of(**loss),
        TrainerSettings.of(batch_tokens=budget),
        TrainSettings(),
        Path(),
        checkpoint,
    )
    samples = [s for r, made, gain in episodes for s in merge_calls(r, made, TrainingSignal(gain))]
    [batch] = minibatches(samples, count=1, epochs=1, seed=0)
    metrics = trainer.backward(batch)

    expected = {
        name.removeprefix("base_model.model."): parameter.grad
        for name, parameter in plain.named_parameters()
        if parameter.requires_grad
    }
    actual = {name: p.grad.cpu() for name, p in trainer.weights.trainable().items()}
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-2
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert metrics["loss"] == pytest.approx(expected_loss.item(), abs=1e-5)
    assert 0 < metrics["clip_fraction"] < 1


@pytest.mark.parametrize("architecture", ON_TREE + PLAIN)
@pytest.mark.parametrize("lora", [{"rank": 4, "alpha": 8}, None], ids=["lora", "full"])
@pytest.mark.parametrize(("seed", "budget"), [(0, 1000), (1, 40), (2, 1)])
def test_gradient_is_that_of_one_call_at_a_time(
    tiny_model, tmp_path, architecture, lora, seed, budget
):
    folder = tiny_model(architecture)
    assert_plain_gradient(folder, tmp_path, seed, lora=lora, budget=budget, kl=0.1, entropy=0.05)


@pytest.mark.parametrize("architecture", ON_TREE)
@pytest.mark.parametrize("seed", [3, 4])
def test_cutting_attention_and_the_head_into_pieces_changes_nothing(
    tiny_model, tmp_path, monkeypatch, architecture, seed
):
    monkeypatch.setattr(block_attention, "_ON_CPU", BlockSize(rows=7, unshared=3))
    monkeypatch.setitem(scoring.LOGITS_AT_ONCE, "cpu", 5 * len(TOKENS))
    assert_plain_gradient(tiny_model(architecture), tmp_path, seed, lora=None, budget=1000)


@pytest.mark.parametrize("architecture", ON_TREE)
@pytest.mark.parametrize("logits_at_once", [5 * len(TOKENS), 2**24])
def test_a_frozen_head_gives_the_gradient_in_one_pass(
    tiny_model, tmp_path, monkeypatch, architecture, logits_at_once
):
    monkeypatch.setitem(scoring.LOGITS_AT_ONCE, "cpu", logits_at_once)
    monkeypatch.delattr(scoring, "score")
    assert_plain_gradient(tiny_model(architecture), tmp_path, 6, lora={}, budget=60, kl=0.1)


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_attending_again_as_on_a_gpu_changes_nothing(
    tiny_model, tmp_path, monkeypatch, architecture
):
    monkeypatch.setattr(block_attention, "_has_halves", lambda *_: False)
    monkeypatch.setattr(block_attention, "_ON_CPU", BlockSize(rows=7, unshared=100))
    assert_plain_gradient(tiny_model(architecture), tmp_path, 3, lora=None, budget=1000)


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "full"])
@pytest.mark.parametrize("on_onednn", [False, True])
def test_either_matrix_library_serves_a_model_that_edits_outputs_in_place(
    tiny_model, tmp_path, monkeypatch, lora, on_onednn
):
    if on_onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("torch was built without oneDNN")
    monkeypatch.setattr(kernels, "_PREFERS_ONEDNN", on_onednn)
    assert_plain_gradient(tiny_model("olmo"), tmp_path, 1, lora=lora, budget=40)


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_the_fused_layers_still_fit_transformers_and_peft(tiny_model, tmp_path, architecture):
    settings = ModelSettings(path=str(tiny_model(architecture)), device="cpu")
    moved_checkpoint(settings, tmp_path)
    block = load_weights(settings, Path(), tmp_path).model.model.layers[0]
    assert block.input_layernorm.forward.func is llama._norm
    assert block.mlp.forward.func is llama._gated
    assert block.self_attn.forward.func is llama._attention
    assert block.mlp.up_proj.forward.func is kernels._adapted_forward


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_top_p_trains_the_truncated_distribution(tiny_model, tmp_path, architecture):
    assert_plain_gradient(tiny_model(architecture), tmp_path, 5, lora=None, budget=60, top_p=0.95)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "full"])
def test_recomputing_activations_changes_nothing(
    tiny_model, tmp_path, monkeypatch, architecture, lora
):
    monkeypatch.setattr(recompute, "free_memory", lambda _: 0)
    assert_plain_gradient(tiny_model(architecture), tmp_path, 1, lora=lora, budget=40, kl=0.1)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_layers_run_again_only_when_memory_is_short_and_give_the_same_bits(
    tiny_model, tmp_path, monkeypatch, architecture
):
    settings = ModelSettings(path=str(tiny_model(architecture)), device="cpu", lora=None)
    parts = AlgorithmSettings.of(), TrainerSettings.of(), TrainSettings()
    call = make_call("r", 0, [2, 3, 4, 5], [6, 7, 8])

    def passes_and_gradients(free):
        monkeypatch.setattr(recompute, "free_memory", lambda _: free)
        trainer, passes = EmbeddedTrainer(settings, *parts, Path(), tmp_path), []
        first = next(trainer.weights.model.model.layers[0].children())
        first.register_forward_pre_hook(lambda *_: passes.append(1))
        trainer.backward(merge_calls(make_rollout("r"), [call], TrainingSignal(1.0)))
        return len(passes), {name: p.grad for name, p in trainer.weights.trainable().items()}

    (once, kept), (twice, recomputed) = map(passes_and_gradients, (2**30, 2**10))
    assert (once, twice) == (1, 2)
    torch.testing.assert_close(recomputed, kept, atol=0, rtol=0)


@pytest.mark.parametrize("architecture", ON_TREE + PLAIN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_what_a_tree_cannot_express_takes_the_plain_path(tiny_model, architecture, dtype):
    reason = why_tree_unsupported(stock_model(tiny_model(architecture)).to(dtype))
    expected = {"lfm2": "conv layers", "granite": "logits are scaled"}
    assert expected[architecture] in reason if architecture in PLAIN else reason is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_ignores_the_given_positions_takes_the_plain_path(tiny_model, dtype):
    def count_from_0(_, arguments, named):
        return arguments, named | {"position_ids": None}

    model = stock_model(tiny_model()).to(dtype)
    model.base_model.register_forward_pre_hook(count_from_0, with_kwargs=True)
    assert "on a tree are off" in why_tree_unsupported(model)


def test_a_gradient_that_is_not_finite_is_never_applied(tiny_model, tmp_path):
    settings = ModelSettings(path=str(tiny_model()), lora=None)
    trainer = EmbeddedTrainer(
        settings, AlgorithmSettings.of(), TrainerSettings.of(), TrainSettings(), Path(), tmp_path
    )
    before = {name: p.clone() for name, p in trainer.weights.trainable().items()}
    call = replace(make_call("r", 0, [2, 3], [4]), logprobs=[float("nan")])
    with pytest.raises(Diverged, match=r"step 1\b"):
        trainer.step(merge_calls(make_rollout("r"), [call], TrainingSignal(1.0)), 1)
    torch.testing.assert_close(trainer.weights.trainable(), before, atol=0, rtol=0)
