"""The keys of verl's Hydra configuration, read from its package without importing it."""

import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import yaml

from etude.schema.errors import ProcessFailed, suggest
from etude.schema.records import Json

# Hydra's composition of ppo_trainer.yaml, which verl ships as one file.
_COMPOSED = "trainer/config/_generated_ppo_trainer.yaml"


class Schema:
    def __init__(self, keys: Iterable[str], open_keys: Iterable[str] = ()) -> None:
        self.keys = {key for key in keys if "*" not in key}
        self._open = tuple(f"{key}." for key in open_keys)  # mappings that take any key

    @classmethod
    def read(cls, package: Path) -> Self:
        try:
            values = dict(_flat(yaml.safe_load((package / _COMPOSED).read_bytes())))
        except (OSError, yaml.YAMLError, AttributeError):
            raise ProcessFailed(
                f"verl's {package / _COMPOSED} cannot be read. Install verl again."
            ) from None
        return cls(values, [key for key, value in values.items() if value == {}])

    def __contains__(self, key: str) -> bool:
        return key in self.keys or key.startswith(self._open)

    def nearest(self, key: str) -> str:
        """The same key in another section, or else the first part that is off, fixed."""
        *section, word = self._known_start(key)
        start, rest = "".join(f"{part}." for part in section), key.split(".")[len(section) + 1 :]
        name = key.rpartition(".")[2]
        spelt = difflib.get_close_matches(word, self._under(start), n=1, cutoff=0.75)
        near = [start + ".".join([other, *rest]) for other in spelt]
        moved = [other for other in self.keys if other.endswith(f".{name}")]
        near += difflib.get_close_matches(key, moved, n=1, cutoff=0)
        return f"Did you mean '{near[0]}'?" if near else ""

    def hint(self, key: str) -> str:
        *section, word = self._known_start(key)
        if below := self._under(f"{key}."):
            return f"It is a section, with the keys {', '.join(sorted(below))}."
        start = "".join(f"{part}." for part in section)
        if start[:-1] in self.keys:
            return f"Give {start[:-1]} a value, not a mapping."
        return self.nearest(key) or suggest(word, self._under(start))

    def _known_start(self, key: str) -> list[str]:
        """Its parts, up to and with the first that verl does not have."""
        parts, start = key.split("."), ""
        for size, part in enumerate(parts, 1):
            if part not in self._under(start):
                return parts[:size]
            start += f"{part}."
        return parts

    def _under(self, start: str) -> set[str]:
        return {key[len(start) :].partition(".")[0] for key in self.keys if key.startswith(start)}


def _flat(values: Json, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        elif name != "_target_":
            yield prefix + name, value
