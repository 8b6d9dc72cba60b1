"""Both trainers' gradients against stock Transformers in float32, at many lengths."""

import pytest
import torch

from tests.gpu.models import (
    DEVICE,
    embedded_trainer,
    model_settings,
    random_ids,
    sample_of,
    verl_trainer,
)
from tests.support.reference import reply_logprobs, stock_model
from tests.verl.test_trainer import gradients_in

# cuDNN's masked kernel fails 64 past a multiple of 128. The embedded trainer skips each last token.
TRICKY = [64, 192, 320, 1088, 2112, 4160] if DEVICE == "cuda" else [64, 192]
# At 67 and 131 its last row is alone in a tile of the efficient kernel.
LENGTHS = sorted([9, 37, 65, 67, 128, 129, 131, 255, *TRICKY, *(length + 2 for length in TRICKY)])
LIMITS = {"float32": 1e-3, "bfloat16": 0.05}


def two_samples(tokens, shared):
    """If they share nothing, verl packs them into one row, which needs a mask."""
    first, start = tokens // 3, random_ids(0, shared)
    return [sample_of(start + random_ids(n, n), shared + n // 2) for n in (first, tokens - first)]


def error_against_stock(found, plain, samples):
    plain.zero_grad()
    cuts = [(sample.input_ids, sample.loss_mask.index(True)) for sample in samples]
    (-torch.cat([reply_logprobs(plain, ids[:at], ids[at:]) for ids, at in cuts]).mean()).backward()
    trained = [(n, p.grad) for n, p in plain.named_parameters() if p.requires_grad]
    expected = torch.cat([gradient.flatten() for _, gradient in trained])
    actual = torch.cat([found[n.removeprefix("base_model.model.")].flatten() for n, _ in trained])
    return float((actual.to(DEVICE) - expected).norm() / expected.norm())


def check(gradient_of, folder, checkpoint, dtype, note):
    plain = stock_model(folder, checkpoint, attn_implementation="eager").to(DEVICE)
    batches = {str(tokens): two_samples(tokens, 0) for tokens in LENGTHS}
    batches |= {f"{tokens} after 700": two_samples(tokens, 700) for tokens in LENGTHS[::4]}
    errors = {n: error_against_stock(gradient_of(b), plain, b) for n, b in batches.items()}
    note(error_by_tokens={tokens: float(f"{error:.2g}") for tokens, error in errors.items()})
    assert all(error < LIMITS[dtype] for error in errors.values()), errors


@pytest.mark.parametrize(
    ("dtype", "lora"), [("float32", {}), ("bfloat16", {}), ("float32", None)], ids=str
)
def test_embedded(random_model, tmp_path, note, dtype, lora):
    folder = random_model("four-layers")
    model = model_settings(folder, tmp_path, dtype=dtype, lora=lora)
    trainer = embedded_trainer(model, tmp_path, batch_tokens=8192)

    def gradient_of(samples):
        trainer.weights.model.zero_grad()
        trainer.backward(samples)
        return {name: parameter.grad for name, parameter in trainer.weights.trainable().items()}

    check(gradient_of, folder, tmp_path, dtype, note)


def test_verl(random_model, verl_python, tmp_path, note):
    folder = random_model("four-layers")
    model = model_settings(folder, tmp_path, dtype="bfloat16")
    with verl_trainer(model, tmp_path, verl_python, batch_tokens=8192) as trainer:

        def gradient_of(samples):
            trainer.step(samples, 1)
            trainer.save(saved := tmp_path / samples[0].sample_id / samples[1].sample_id)
            return gradients_in(saved)

        check(gradient_of, folder, tmp_path, "bfloat16", note)
