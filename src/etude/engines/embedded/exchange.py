"""Puts new weights into a model that samples, so that it answers as a newly loaded one would."""

from pathlib import Path

import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

from etude.engines.embedded.weights import Weights, load_model
from etude.schema.version import ADAPTER_FOLDER, MODEL_FOLDER

_PEFT_PREFIX = "base_model.model."


class ReloadableWeights:
    def __init__(self, weights: Weights) -> None:
        self._settings, self._has_adapter = weights.settings, weights.adapter is not None
        # As the adapter's file names them.
        self._parameters = {
            _PEFT_PREFIX + name.replace(".default", ""): parameter
            for name, parameter in weights.trainable().items()
        }
        # Copies, since taking a merged adapter out again would leave its rounding behind.
        self._unmerged = {
            layer: layer.get_base_layer().weight.detach().clone()
            for layer in weights.model.modules()
            if weights.merges and isinstance(layer, LoraLayer)
        }
        self.model = weights.for_sampling()

    @torch.no_grad()
    def take(self, checkpoint: Path) -> None:
        if not self._has_adapter:
            # Through Transformers, whose files may name and stack tensors in another way.
            on_cpu = self._settings.model_copy(update={"device": "cpu"})
            self.model.load_state_dict(load_model(on_cpu, checkpoint / MODEL_FOLDER).state_dict())
            return
        saved = load_file(checkpoint / ADAPTER_FOLDER / "adapter_model.safetensors")
        for name, parameter in self._parameters.items():
            parameter.copy_(saved[name])
        for layer, weight in self._unmerged.items():
            layer.get_base_layer().weight.copy_(weight)
        for layer in self._unmerged:
            layer.merged_adapters.clear()
            layer.merge()
