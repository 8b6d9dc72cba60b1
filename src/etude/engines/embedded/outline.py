"""Models built from a configuration alone, for what needs their shape and not their weights."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from etude.chat.template import why_unloadable
from etude.config.settings import ModelSettings
from etude.engines.embedded.weights import Weights, with_new_adapter
from etude.schema.errors import Unloadable

_SMALL = {
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
}


def read_config(folder: Path) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Unloadable(
            f"{folder} cannot be loaded as a language model: {why_unloadable(error)}"
        ) from error


def outline(settings: ModelSettings, folder: Path) -> Weights:
    """On the meta device, where it takes no memory."""
    with torch.device("meta"):
        return Weights(settings, folder, _build(read_config(folder)))


def save_new_adapter(settings: ModelSettings, folder: Path, seed: int, checkpoint: Path) -> None:
    """The same bytes for any device, dtype and engine, so that adding an engine keeps v0."""
    base = outline(settings, folder)
    # PEFT puts an adapter beside its layer's weight, which it never reads: one number will do.
    for layer in base.model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, torch.nn.Parameter(torch.zeros(()).expand(weight.shape)))
    with_new_adapter(base, seed).save(checkpoint)


def miniature(config: Any) -> Any:
    """The same architecture with two thin layers of random weights."""
    small = copy.deepcopy(config)
    text = small.get_text_config()
    for name, size in _SMALL.items():
        if isinstance(given := getattr(text, name, None), int):
            setattr(text, name, min(given, size))
    if kinds := getattr(text, "layer_types", None):
        text.layer_types = [*dict.fromkeys(kinds), *kinds][: text.num_hidden_layers]
    text.pad_token_id = None
    torch.manual_seed(0)
    return _build(small).eval()


def _build(config: Any) -> Any:
    try:
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    except ValueError as error:
        problem = str(error).splitlines()[0]
        raise Unloadable(f"{config.name_or_path} is not a language model: {problem}") from error
