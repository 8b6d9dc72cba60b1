"""Random models with the shapes of real ones, and samples of random tokens for them."""

import os
import random
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from etude.config.components import AlgorithmSettings, TrainerSettings
from etude.config.settings import ModelSettings, TrainSettings
from etude.engines.embedded.trainer import EmbeddedTrainer
from etude.engines.embedded.weights import save_new_adapter
from etude.engines.verl.job import VerlJob
from etude.engines.verl.trainer import open_verl
from etude.schema.records import Sample
from tests.support.models import save_tiny_model

# "cpu" rehearses the checks, on small models.
DEVICE = os.environ.get("ETUDE_TEST_DEVICE", "cuda")
_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
_KEYS += ("num_attention_heads", "num_key_value_heads")
SIZES = {
    "qwen2.5-1.5b": ("qwen2", 28, 1536, 8960, 151936, 12, 2),
    "four-layers": ("qwen2", 4, 1536, 8960, 32000, 12, 2),
    "smollm2-360m": ("llama", 32, 960, 2560, 49152, 15, 5),
}
if DEVICE == "cpu":
    SIZES = {name: (kind, 2, 64, 128, 512, 4, 2) for name, (kind, *_) in SIZES.items()}
# With no momentum and no clipping, Adam's saved first moment is the last gradient.
STILL = TrainSettings(lr=1e-20, betas=(0.0, 0.999), max_grad_norm=1e9)


def save_random_model(name, folder):
    architecture, *sizes = SIZES[name]
    save_tiny_model(architecture, folder)  # for its tokenizer
    sizes = dict(zip(_KEYS, sizes, strict=True))
    options = {"tie_word_embeddings": True, "max_position_embeddings": 2**16}
    options |= dict.fromkeys(("bos_token_id", "eos_token_id"), 1)
    config = transformers.AutoConfig.for_model(architecture, **sizes, **options)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def model_settings(folder, checkpoint, **given):
    """Also saves an adapter in `checkpoint`, which has moved from its start, unless it has none."""
    model = ModelSettings(path=str(folder), device=DEVICE, **given)
    checkpoint.mkdir(exist_ok=True)
    if model.lora:
        save_new_adapter(model, folder, 0, checkpoint)
        file, stream = checkpoint / "adapter/adapter_model.safetensors", torch.manual_seed(1)
        noisy = {
            k: t + 0.01 * torch.randn(t.shape, generator=stream) for k, t in load_file(file).items()
        }
        save_file(noisy, file)
    return model


def random_ids(seed, length):
    return random.Random(seed).choices(range(2, 500), k=length)


def sample_of(ids, prompt_length):
    name, ones = str(hash(tuple(ids))), [1.0] * len(ids)
    mask = [at >= prompt_length for at in range(len(ids))]
    return Sample(name, name, "group", ids, mask, [*map(float, mask)], temperature=ones, top_p=ones)


def embedded_trainer(model, checkpoint, **settings):
    parts = AlgorithmSettings.of(name="sft"), TrainerSettings.of(**settings), STILL
    return EmbeddedTrainer(model, *parts, Path(), checkpoint)


def verl_trainer(model, checkpoint, python, algorithm=None, **settings):
    job = VerlJob(
        model=model,
        algorithm=algorithm or AlgorithmSettings.of(name="sft"),
        trainer=TrainerSettings.of(name="verl", python=str(python), devices=1, **settings),
        train=STILL,
        base=Path(model.path),
        checkpoint=checkpoint,
        root=checkpoint,
        overrides={},
    )
    return open_verl(job, Path())
