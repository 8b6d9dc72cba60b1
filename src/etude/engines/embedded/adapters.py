"""Several LoRA adapters on one copy of a model, each applied to its own rows of a pass."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from etude.engines.embedded.attention import tree_hidden_states
from etude.engines.embedded.tree import Branch, TokenTree, by_root
from etude.engines.embedded.weights import PEFT_PREFIX, is_quantized
from etude.schema.files import unreadable
from etude.schema.version import ADAPTER_FOLDER

# PEFT's settings that the tensors show, or that do not change what a loaded adapter computes.
_UNDERSTOOD = {
    *("r", "lora_alpha", "target_modules", "exclude_modules", "lora_dropout", "task_type"),
    *("base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "peft_version"),
}
# Taking a larger change out of a weight again would leave too much of its rounding behind.
_LARGEST_MERGED = 1.0
_PROBE_TOKENS = 7


class LowRank(NamedTuple):
    """The change `scale * up @ down` to a layer's weight."""

    up: Tensor
    down: Tensor
    scale: float = 1.0

    @property
    def bound(self) -> float:
        """What no entry of the change exceeds, in size."""
        return abs(self.scale) * float(self.up.norm(dim=1).max() * self.down.norm(dim=0).max())


Adapter = dict[str, LowRank]  # by layer; the base model's is empty


@torch.inference_mode()
def _rowwise_layers(model: Any) -> dict[str, nn.Linear]:
    """The linear layers that see all of a pass's tokens in order, as a routed expert does not."""
    found = {}

    def note(name: str, layer: nn.Linear, inputs: tuple[Tensor, ...], output: object) -> None:
        is_plain = len(inputs) == 1 and isinstance(output, Tensor)
        if is_plain and inputs[0].shape[:-1] in [(_PROBE_TOKENS,), (1, _PROBE_TOKENS)]:
            found[name] = layer

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and ".experts." not in name:
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        tree_hidden_states(model, [TokenTree().extend([0] * _PROBE_TOKENS)])
    return found


def _read(folder: Path, layers: dict[str, nn.Linear], dtype: torch.dtype) -> Adapter | None:
    if not (file := folder / "adapter_model.safetensors").exists():
        raise unreadable(file, FileNotFoundError())
    try:
        config, usual = json.loads((folder / "adapter_config.json").read_bytes()), LoraConfig()
        if any(config[key] != getattr(usual, key, None) for key in config.keys() - _UNDERSTOOD):
            return None
        rank, alpha, tensors, adapter = config["r"], config["lora_alpha"], load_file(file), {}
        for name, layer in layers.items():
            if (key := f"{PEFT_PREFIX}{name}.lora_A.weight") in tensors:
                down, up = tensors.pop(key), tensors.pop(f"{PEFT_PREFIX}{name}.lora_B.weight")
                if (*up.shape, *down.shape) != (layer.out_features, rank, rank, layer.in_features):
                    raise ValueError(f"its tensors for {name} do not fit the model")
                # Copies, which outlast the file.
                up, down = (t.to(layer.weight.device, dtype, copy=True) for t in (up, down))
                adapter[name] = LowRank(up, down, alpha / rank)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        raise unreadable(folder, error) from error
    return None if tensors else adapter


class AdapterSet:
    """The adapters of a model, by their roots in the cache.

    In float32 the oldest is merged into the weights, so that its rows cost nothing more. The rows
    of the others get the difference from it, which has low rank too.
    """

    def __init__(self, model: Any) -> None:
        self._layers, self._dtype = _rowwise_layers(model), model.dtype
        self._merges = model.dtype == torch.float32 and not is_quantized(model)
        self._adapters: dict[int, Adapter] = {}
        self._merged: Adapter = {}
        self._differences: dict[int, Adapter] = {}
        self._hooks = ExitStack()
        self._rows: list[tuple[slice, Adapter]] = []

    def __contains__(self, root: int) -> bool:
        return root in self._adapters

    def read(self, checkpoint: Path | None) -> Adapter | None:
        """A checkpoint's adapter, or None unless it is plain LoRA on layers that see every row."""
        if checkpoint is None or not (checkpoint / ADAPTER_FOLDER).is_dir():
            return {}
        return _read(checkpoint / ADAPTER_FOLDER, self._layers, self._dtype)

    def add(self, root: int, adapter: Adapter) -> None:
        self._arrange(self._adapters | {root: adapter})

    def remove(self, root: int) -> None:
        self._arrange({other: each for other, each in self._adapters.items() if other != root})

    @contextmanager
    def applied(self, branches: Sequence[Branch]) -> Iterator[None]:
        """For one pass over these branches."""
        start = 0
        for run in by_root(branches):
            stop = start + sum(len(branch.tokens) for branch in run)
            if difference := self._differences[run[0].root]:
                self._rows.append((slice(start, stop), difference))
            start = stop
        try:
            yield
        finally:
            self._rows = []

    def _arrange(self, adapters: dict[int, Adapter]) -> None:
        merged = oldest = next(iter(adapters.values()), self._merged)
        if oldest is not self._merged and not self._may_merge(oldest):
            merged = {}
        # All that takes memory comes first, so that a failure changes nothing.
        differences = {root: _minus(adapter, merged) for root, adapter in adapters.items()}
        for name, change in _minus(merged, self._merged).items():
            self._layers[name].weight.data.addmm_(change.up, change.down, alpha=change.scale)
        self._adapters, self._merged, self._differences = adapters, merged, differences
        self._hooks.close()
        for name in {name for difference in differences.values() for name in difference}:
            hook = self._layers[name].register_forward_hook(partial(self._correct, name))
            self._hooks.enter_context(hook)

    def _may_merge(self, adapter: Adapter) -> bool:
        return self._merges and all(each.bound <= _LARGEST_MERGED for each in adapter.values())

    def _correct(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        for rows, difference in self._rows:
            if change := difference.get(name):
                up, down, scale = change
                narrow = nn.functional.linear(inputs[0].flatten(0, -2)[rows].to(down.dtype), down)
                output.view(-1, len(up))[rows].addmm_(narrow, up.T, alpha=scale)


def _minus(adapter: Adapter, other: Adapter) -> Adapter:
    if adapter is other:
        return {}
    difference = dict(adapter)
    for name, (up, down, scale) in other.items():
        if own := adapter.get(name):
            ups = torch.cat([own.scale * own.up, -scale * up], 1)
            difference[name] = LowRank(ups, torch.cat([own.down, down]))
        else:
            difference[name] = LowRank(up, down, -scale)
    return difference
