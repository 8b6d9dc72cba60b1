"""PPO's estimate of what a token will earn, read from the policy's last hidden state."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from etude.config.settings import TrainSettings
from etude.engines.embedded.optimizer import Optimizer, read_tensors
from etude.schema.version import OPTIMIZER_FILE, VALUE_FOLDER

_WEIGHTS_FILE = "weights.safetensors"


class ValueHead:
    """PPO's critic. Its files are apart from the policy's, so that any algorithm can go on."""

    def __init__(
        self, width: int, device: torch.device, train: TrainSettings, checkpoint: Path
    ) -> None:
        self.layer = torch.nn.Linear(width, 1, device=device)
        for parameter in self.layer.parameters():
            torch.nn.init.zeros_(parameter)
        self.optimizer = Optimizer(dict(self.layer.named_parameters()), train)
        if (folder := checkpoint / VALUE_FOLDER).is_dir():
            self.layer.load_state_dict(read_tensors(folder / _WEIGHTS_FILE))
            self.optimizer.load(folder / OPTIMIZER_FILE)

    def __call__(self, hidden: Tensor) -> Tensor:
        # At unit length, since the states' size differs tenfold between models.
        values: Tensor = self.layer(torch.nn.functional.normalize(hidden.float(), dim=-1))
        return values[:, 0]

    def save(self, checkpoint: Path) -> None:
        (folder := checkpoint / VALUE_FOLDER).mkdir()
        save_file(self.layer.state_dict(), folder / _WEIGHTS_FILE)
        self.optimizer.save(folder / OPTIMIZER_FILE)
