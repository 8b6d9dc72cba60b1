"""Checks the `verl:` section against the keys of the installed verl."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import yaml

from etude.config.compose import Config
from etude.config.verl.keys import RULES, hint_for, is_unlisted
from etude.engines.machine import interpreter, package_folder
from etude.schema.errors import InputError, ProcessFailed, UnknownName, Unsupported, suggest
from etude.schema.records import Json

# Hydra's composition of ppo_trainer.yaml, which verl ships as one file.
_COMPOSED = "trainer/config/_generated_ppo_trainer.yaml"


class VerlSchema:
    """The keys of verl's Hydra configuration, read without importing it."""

    def __init__(self, keys: Iterable[str], open_keys: Iterable[str] = ()) -> None:
        self.keys = {key for key in keys if "*" not in key}
        self._open = tuple(f"{key}." for key in open_keys)  # mappings that take any key

    @classmethod
    def read(cls, package: Path) -> Self:
        try:
            values = dict(_flat(yaml.safe_load((package / _COMPOSED).read_bytes())))
        except (OSError, yaml.YAMLError, AttributeError):
            message = f"verl's {package / _COMPOSED} cannot be read. Install verl again."
            raise ProcessFailed(message) from None
        return cls(values, [key for key, value in values.items() if value == {}])

    def __contains__(self, key: str) -> bool:
        return key in self.keys or key.startswith(self._open)

    def nearest(self, key: str) -> str:
        """The same key in another section, or else the first part that is off, fixed."""
        start, word = self._first_unknown(key)
        rest, name = key.split(".")[start.count(".") + 1 :], key.rpartition(".")[2]
        spelt = difflib.get_close_matches(word, self._under(start), n=1, cutoff=0.75)
        near = [start + ".".join([other, *rest]) for other in spelt]
        moved = [other for other in self.keys if other.endswith(f".{name}")]
        near += difflib.get_close_matches(key, moved, n=1, cutoff=0)
        return f"Did you mean '{near[0]}'?" if near else ""

    def hint(self, key: str) -> str:
        start, word = self._first_unknown(key)
        if below := self._under(f"{key}."):
            return f"It is a section, with the keys {', '.join(sorted(below))}."
        if start[:-1] in self.keys:
            return f"Give {start[:-1]} a value, not a mapping."
        return self.nearest(key) or suggest(word, self._under(start))

    def _first_unknown(self, key: str) -> tuple[str, str]:
        """The start that verl has, and the part after it: one that verl lacks, or else the last."""
        start, (word, *rest) = "", key.split(".")
        while rest and word in self._under(start):
            start, word = f"{start}{word}.", rest.pop(0)
        return start, word

    def _under(self, start: str) -> set[str]:
        return {key[len(start) :].partition(".")[0] for key in self.keys if key.startswith(start)}


def _flat(values: Json, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        elif name != "_target_":
            yield prefix + name, value


def check_verl_keys(config: Config, root: Path) -> None:
    """Checks the keys against verl's own. Without verl, those that Etude knows still work."""
    schemas: dict[str | None, VerlSchema | None] = {}
    for scope in config.everywhere:
        if scope.verl and (python := scope.settings.trainer.value_of("python")) not in schemas:
            schemas[python] = _schema(python, root)
        for item in scope.verl:
            name, place, schema = item.key.name, item.key.place, schemas[python]
            if schema and name not in schema and not is_unlisted(name):
                raise UnknownName(f"{place}: verl has no key '{name}'. {schema.hint(name)}")
            if item.outcome is None:
                near = "" if schema else VerlSchema(RULES).nearest(name)
                hint = f"{hint_for(name)} {near}".strip()
                raise Unsupported(f"{place}: Etude cannot apply verl's {name}. {hint}")


def _schema(setting: str | None, root: Path) -> VerlSchema | None:
    with suppress(InputError):
        folder = package_folder("verl", interpreter("verl", setting, root))
        return VerlSchema.read(folder)
    return None
