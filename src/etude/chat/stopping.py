"""The tokens that end a reply, and a saved model's settings made to say so."""

import json
from pathlib import Path
from typing import Any

from etude.schema.errors import Inaccessible

GENERATION_FILE = "generation_config.json"


def stop_ids(folder: Path, tokenizer: Any) -> list[int]:
    """All end tokens. The first is the tokenizer's, at which Transformers would not stop."""
    ends = dict.fromkeys([tokenizer.eos_token_id, *end_tokens(folder)])
    return [token for token in ends if token is not None]


def save_stop_ids(folder: Path, ids: list[int]) -> None:
    """Writes them into each of a saved model's settings files that has other ones."""
    for path in filter(Path.is_file, (folder / "config.json", folder / GENERATION_FILE)):
        settings = json.loads(path.read_bytes())
        ends = settings.get("eos_token_id")
        if ids and {*ids} != {*(ends if isinstance(ends, list) else [ends])}:
            settings["eos_token_id"] = ids if ids[1:] else ids[0]
            path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def end_tokens(folder: Path) -> list[int | None]:
    """The end tokens of the generation settings, or of the model's where there are none."""
    path = folder / GENERATION_FILE
    path = path if path.is_file() else folder / "config.json"
    try:
        ends = json.loads(path.read_bytes()).get("eos_token_id")
    except (OSError, ValueError) as error:
        raise Inaccessible(f"{path} cannot be read: {error}") from error
    return ends if isinstance(ends, list) else [ends]
