"""Loads adapters into a running server, and takes them out again."""

import contextlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

from etude.engines.vllm.server import Server, ServerError
from etude.schema.files import unreadable
from etude.schema.identity import path_digest

_PREFIX = "etude-"


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    rank: int

    @staticmethod
    def read(folder: Path) -> "Adapter":
        """Named by its content: vLLM keys cached prefixes by the name, and keeps them for good."""
        config = folder / "adapter_config.json"
        try:
            rank = int(json.loads(config.read_bytes())["r"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise unreadable(config, error) from error
        return Adapter(_PREFIX + path_digest(folder), folder.resolve(), rank)

    def load(self, server: Server) -> None:
        try:
            server.ask("load_lora_adapter", {"lora_name": self.name, "lora_path": str(self.folder)})
        except ServerError as error:
            # Whoever loaded this name first loaded the same weights.
            if error.status != 400 or all(card["id"] != self.name for card in server.models()):
                raise


def trial_adapter(folder: Path, rank: int) -> Adapter:
    """A few zeros that vLLM takes for an adapter, since it pads each matrix to the layer's size."""
    layer, size = "base_model.model.model.layers.0.mlp.down_proj", 4 * rank
    tensors = {
        f"{layer}.lora_A.weight": {"shape": [rank, 1], "data_offsets": [0, size]},
        f"{layer}.lora_B.weight": {"shape": [1, rank], "data_offsets": [size, 2 * size]},
    }
    header = json.dumps({name: {"dtype": "F32", **at} for name, at in tensors.items()}).encode()
    # Safetensors by hand, as the library comes only with the `embedded` extra.
    content = len(header).to_bytes(8, "little") + header + bytes(2 * size)
    (folder / "adapter_model.safetensors").write_bytes(content)
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    folder.chmod(0o755)  # the server may be another user's
    return Adapter.read(folder)


def unload(server: Server, name: str) -> None:
    """Never fails: what is left behind does no harm, and goes with the next stage's sweep."""
    with contextlib.suppress(ServerError):
        replace(server, max_retries=0).ask("unload_lora_adapter", {"lora_name": name})


def sweep(server: Server, project: list[Path], coming: Adapter) -> None:
    """Unloads what this project's killed stages left. A sampler that is alive loads its own again.

    A namesake of `coming` goes too, since vLLM may read its folder again, which may be gone.
    """
    for card in server.models():
        is_ours = card["id"].startswith(_PREFIX) and card.get("parent")
        is_here = any(map(Path(card.get("root") or "").is_relative_to, project))
        if is_ours and (is_here or card["id"] == coming.name):
            unload(server, card["id"])
