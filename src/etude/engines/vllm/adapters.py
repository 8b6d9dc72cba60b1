"""Loads adapters into a running server, and takes them out again."""

import contextlib
import json
from dataclasses import dataclass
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


def unload(server: Server, name: str) -> None:
    """Never fails: what is left behind does no harm, and goes with the next stage's sweep."""
    with contextlib.suppress(ServerError):
        server.ask("unload_lora_adapter", {"lora_name": name})


def sweep(server: Server, project: Path, coming: Adapter) -> None:
    """Unloads what this project's killed stages left. A sampler that is alive loads its own again.

    A namesake of `coming` goes too, since vLLM may read its folder again, which may be gone.
    """
    for card in server.models():
        is_ours = card["id"].startswith(_PREFIX) and card.get("parent")
        is_here = Path(card.get("root") or "").is_relative_to(project)
        if is_ours and (is_here or card["id"] == coming.name):
            unload(server, card["id"])
