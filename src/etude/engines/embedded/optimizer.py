"""AdamW, with state that is saved by parameter name and without pickles."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from etude.config.settings import TrainSettings
from etude.schema.errors import Diverged, EtudeError
from etude.schema.files import unreadable


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise unreadable(path, error) from error


class Optimizer:
    """AdamW with gradient clipping and the learning rate's schedule."""

    def __init__(self, parameters: dict[str, torch.nn.Parameter], settings: TrainSettings) -> None:
        self._parameters, self._settings = parameters, settings
        weights, betas, decay = parameters.values(), settings.betas, settings.weight_decay
        self._adam = torch.optim.AdamW(weights, betas=betas, weight_decay=decay, fused=True)

    def step(self, global_step: int, lr_scale: float = 1.0) -> dict[str, float]:
        """Applies the gradients as step number `global_step`, counted from 1, and clears them."""
        settings = self._settings
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), settings.max_grad_norm)
        if not norm.isfinite():
            raise not_finite(global_step)
        lr = lr_scale * learning_rate(settings, global_step)
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        self._adam.zero_grad()
        return {"grad_norm": float(norm), "lr": lr}

    def save(self, path: Path) -> None:
        state = named_state(self._adam, self._parameters)
        save_file({name: tensor.contiguous() for name, tensor in state.items()}, path)

    def load(self, path: Path) -> None:
        numbers = {name: number for number, name in enumerate(self._parameters)}
        state: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in read_tensors(path).items():
            name, _, part = key.rpartition("/")
            state[numbers[name]][part] = tensor.clone()
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state})


def named_state(adam: Any, parameters: dict[str, Any]) -> dict[str, torch.Tensor]:
    """An optimizer's state, by the names that its file has."""
    states = {name: adam.state.get(parameter, {}) for name, parameter in parameters.items()}
    return {f"{name}/{part}": t for name, state in states.items() for part, t in state.items()}


def learning_rate(settings: TrainSettings, global_step: int) -> float:
    """The rate after a linear warm-up. Steps count from 1."""
    return settings.lr * min(1.0, global_step / (settings.warmup_steps + 1))


def not_finite(global_step: int) -> EtudeError:
    problem = f"the gradient of step {global_step} is not finite, so it was not applied."
    if global_step == 1:  # no update has been made, so the rate is not to blame
        return Diverged(f"{problem} Check the loss and the weights, or try model.dtype: float32.")
    return Diverged(f"{problem} Try a lower train.lr.")
