"""What the embedded engine passes on to Transformers, and what it says when memory runs out."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch

from etude.algorithms.base import TrainingSignal
from etude.config.components import AlgorithmSettings, SamplerSettings, TrainerSettings
from etude.config.settings import ModelSettings, TrainSettings
from etude.engines.embedded import decoders, scoring
from etude.engines.embedded.attention import why_tree_unsupported
from etude.engines.embedded.sampler import EmbeddedEngine
from etude.engines.embedded.trainer import EmbeddedTrainer
from etude.engines.embedded.weights import (
    ReloadableWeights,
    load_weights,
    save_new_adapter,
    with_new_adapter,
)
from etude.engines.loading import open_model
from etude.schema.errors import OutOfMemory, Unloadable
from etude.schema.identity import path_digest
from etude.schema.sampling import Decoding
from etude.training.samples import merge_calls
from tests.engines.test_pool import Versions, is_one_engine, together
from tests.support.models import ON_TREE, PLAIN
from tests.support.records import make_call, make_rollout
from tests.support.reference import reply_logprobs, stock_model

PROMPT = [2, 3, 4]


def settings_for(folder, **others):
    return ModelSettings(path=str(folder), device="cpu", max_model_len=64, **others)


def trainer_for(settings, checkpoint, budget=1024):
    sizes, train = TrainerSettings.of(batch_tokens=budget), TrainSettings(lr=0.01)
    return EmbeddedTrainer(settings, AlgorithmSettings.of(), sizes, train, Path(), checkpoint)


def sample_of(prompt, reply, **options):
    [sample] = merge_calls(
        make_rollout("r"), [make_call("r", 0, prompt, reply, **options)], TrainingSignal(1.0)
    )
    return sample


def complete(settings, checkpoint=None, cache_mb=1):
    with closing(EmbeddedEngine(settings, SamplerSettings.of(cache_mb=cache_mb), Path())) as engine:
        _, sampler = engine.load(checkpoint)
        return sampler.submit(PROMPT, Decoding(1.0, 1.0, 6)).result(timeout=60)


def exhaust_memory(*_, **__):
    return torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_scores_come_in_the_order_given(tiny_model, tmp_path, architecture):
    folder = tiny_model(architecture)
    trainer = trainer_for(settings_for(folder, lora=None), tmp_path, budget=10)
    calls = [([9, 8], [7, 6, 5]), ([2, 3], [4]), ([9, 8], [2, 2]), ([5], [6, 7, 8, 9])]
    scores = trainer.compute_logprobs([sample_of(*call) for call in calls])["logprobs"]
    expected = [reply_logprobs(stock_model(folder), *call, 1.0, 1.0).tolist() for call in calls]
    assert scores == [pytest.approx(values, abs=1e-5) for values in expected]
    assert trainer.compute_logprobs([])["logprobs"] == []


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_dtype_and_attention_reach_the_model_and_the_tree_still_serves(tiny_model, attention):
    settings = settings_for(tiny_model(), attention=attention, dtype="bfloat16")
    model = load_weights(settings, Path()).model
    assert why_tree_unsupported(model) is None
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, attention)


@pytest.mark.parametrize(
    "given",
    [
        {"attention": "spda"},
        {"quantization": {"quant_method": "nothing"}},
        {"quantization": {"bits": 4}},
    ],
)
def test_what_transformers_refuses_is_blamed_on_its_setting(tiny_model, given):
    with pytest.raises(Unloadable, match=f"model.{next(iter(given))}"):
        load_weights(settings_for(tiny_model(), **given), Path())


@pytest.mark.parametrize("architecture", ON_TREE + PLAIN)
def test_an_adapter_made_without_weights_is_pefts_own(tiny_model, tmp_path, architecture):
    settings = settings_for(folder := tiny_model(architecture))
    save_new_adapter(settings, folder, 7, tmp_path / "without")
    with_new_adapter(load_weights(settings, Path()), 7).save(tmp_path / "with")
    assert path_digest(tmp_path / "without") == path_digest(tmp_path / "with")


@pytest.mark.parametrize("bits", [4, 8])
def test_an_adapter_on_quantized_weights_is_trained_and_sampled_unmerged(
    tiny_model, tmp_path, bits
):
    # No extra holds it: PEFT would import it in every run, and it may then fetch a kernel.
    if not os.environ.get("ETUDE_TEST_QUANTIZED"):
        pytest.skip("`make test-quantized` runs this")
    settings = settings_for(tiny_model(), quantization={f"load_in_{bits}bit": True})
    save_new_adapter(settings, tiny_model(), 0, tmp_path / "v0")
    trainer = trainer_for(settings, tmp_path / "v0")
    assert any(f"Linear{bits}bit" in type(m).__name__ for m in trainer.weights.model.modules())
    [before] = trainer.compute_logprobs([sample_of(PROMPT, [5, 6])])["logprobs"]
    trainer.step([sample := sample_of(PROMPT, [5, 6], logprobs=before)], 1)
    assert sum(trainer.compute_logprobs([sample])["logprobs"][0]) > sum(before) + 0.1
    trainer.save(tmp_path / "v1")
    sampled = complete(settings, tmp_path / "v1")
    [trained] = trainer.compute_logprobs([sample_of(PROMPT, sampled.token_ids)])["logprobs"]
    assert sampled.logprobs == pytest.approx(trained, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"dtype": "bfloat16"}, *({"quantization": {f"load_in_{n}bit": True}} for n in (4, 8))],
    ids=["bfloat16", "quantized-4", "quantized-8"],
)
def test_versions_on_imprecise_weights_answer_together_as_alone(tiny_model, tmp_path, settings):
    if "quantization" in settings and not os.environ.get("ETUDE_TEST_QUANTIZED"):
        pytest.skip("`make test-quantized` runs this")
    versions = Versions(tiny_model(), tmp_path, **settings)
    checkpoints = versions.new(size=0.2), versions.new(2, size=0.2), None
    with ExitStack() as stack:
        models = [stack.enter_context(versions.open(each)) for each in checkpoints]
        # In 8 bits a row depends on its batch, so the model does not run on a tree.
        assert is_one_engine(*models) == ("load_in_8bit" not in settings.get("quantization", {}))
        calls = [(model, PROMPT, Decoding(1, 1, 6)) for model in models]
        completions = [future.result(60) for future in together(calls)]
    for checkpoint, completion in zip(checkpoints, completions, strict=True):
        what = ModelSettings(**versions.settings), SamplerSettings.of(cache_mb=1), Decoding(1, 1, 6)
        with open_model(*what, tmp_path, checkpoint) as model:
            expected = model.sampler.submit(PROMPT, Decoding(1, 1, 6)).result(60)
        assert completion.token_ids == expected.token_ids
        assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_training_out_of_memory_names_the_setting_to_lower(tiny_model, tmp_path, monkeypatch):
    trainer = trainer_for(settings_for(tiny_model(), lora=None), tmp_path)
    monkeypatch.setattr(scoring, "score", exhaust_memory)
    for work in (trainer.compute_logprobs, lambda samples: trainer.step(samples, 1)):
        with pytest.raises(OutOfMemory, match=r"trainer\.batch_tokens"):
            work([sample_of(PROMPT, [5])])
    monkeypatch.setattr(scoring, "score", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        trainer.compute_logprobs([sample_of(PROMPT, [5])])["logprobs"]


def test_sampling_out_of_memory_names_the_settings_to_lower(tiny_model, monkeypatch):
    def fail_as_a_gpu_does(*_, **__):
        raise torch.OutOfMemoryError

    with pytest.raises(OutOfMemory, match=r"sampler\.cache_mb"):
        complete(settings_for(tiny_model()), cache_mb=2**42)
    monkeypatch.setattr(decoders, "draw", fail_as_a_gpu_does)
    with pytest.raises(OutOfMemory, match=r"sampler\.cache_mb"):
        complete(settings_for(tiny_model()))


def test_setup_out_of_memory_names_the_settings_to_change(project, monkeypatch):
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", exhaust_memory)
    with pytest.raises(OutOfMemory, match=r"loading.*model\.dtype"):
        project.prepare()


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"targets": ["lm_head", "q_proj"]}, {"targets": ["embed_tokens"]}],
    ids=["plain", "dora", "tied-head", "tied-embeddings"],
)
@torch.no_grad()
def test_a_sampler_has_the_trained_model_when_loaded_and_when_reloaded(
    tiny_model, tmp_path, options
):
    versions, ids = Versions(tiny_model("gemma3_text"), tmp_path), torch.tensor([PROMPT])
    first, second = versions.new(**options), versions.new(**options)
    weights = ReloadableWeights(load_weights(ModelSettings(**versions.settings), Path(), first))
    for checkpoint in (first, second):
        expected = stock_model(versions.base, checkpoint)(ids).logits
        torch.testing.assert_close(weights.model(ids).logits, expected, atol=1e-4, rtol=0)
        weights.reload(second)
