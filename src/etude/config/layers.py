"""YAML files as layers of settings that remember where each key was written."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from etude.config.yaml_text import Key as Key
from etude.config.yaml_text import parse
from etude.schema.errors import Inaccessible, Malformed, NotFound
from etude.schema.records import Json


@dataclass(frozen=True)
class Layer:
    path: Path | str  # or what else the user wrote them in
    values: Json
    lines: dict[Key, int]  # 0 where there is no file
    spelling: str = ""  # what the user wrote, if these values are a translation
    origins: dict[Key, str] = field(default_factory=dict)  # of keys that were set over the file

    def place(self, *key: str) -> str:
        """The file and line of `key`, or of its nearest ancestor that was written here."""
        while key and key not in self.lines:
            key = key[:-1]
        written = self.origins.get(key, self.path)
        line = f", line {self.lines[key]}" if key and self.lines[key] else ""
        return f"{written}{line}" + f" ({self.spelling})" * bool(self.spelling)

    def below(self, *prefix: str) -> "Layer":
        """The mapping at `prefix`, as a layer of its own."""
        values = self.values
        for name in prefix:
            values = values[name]
        size = len(prefix)
        lines = {key[size:]: line for key, line in self.lines.items() if key[:size] == prefix}
        origins = {key[size:]: text for key, text in self.origins.items() if key[:size] == prefix}
        return Layer(self.path, values, lines, origins=origins)


def leaves(values: Mapping[Any, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in values.items():
        key = (*prefix, str(name))
        yield from leaves(value, key) if isinstance(value, dict) else [(key, value)]


def nested(dotted: Mapping[str, Any]) -> Json:
    """Of two names where one lies under the other, the later wins."""
    tree: Json = {}
    for name, value in dotted.items():
        *parents, last = name.split(".")
        branch = tree
        for parent in parents:
            if not isinstance(branch.get(parent), dict):
                branch[parent] = {}
            branch = branch[parent]
        branch[last] = value
    return tree


def overridden(lower: Layer, upper: Layer) -> Iterator[str]:
    """A sentence for each value of `lower` that `upper` changes."""
    values = dict(leaves(upper.values))
    for key, value in leaves(lower.values):
        if key in values and values[key] != value:
            yield (
                f"{upper.place(*key)} sets {'.'.join(key)} to {shown(values[key])}, over the "
                f"{shown(value)} of {lower.place(*key)}."
            )


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def read_layer(path: Path) -> Layer:
    try:
        # Only UTF-8, since DVC reads params.yaml too.
        values, lines = parse(path.read_text(encoding="utf-8-sig"))
        if not isinstance(values, dict | None):
            raise Malformed(f"{path}: expected settings in the form `key: value`.")
        OmegaConf.create(values or {})  # which checks each ${...}
    except FileNotFoundError:
        raise NotFound(f"{path} does not exist. Run this in the project's folder.") from None
    except OSError as error:
        raise Inaccessible(f"{path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Malformed(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except UnicodeDecodeError as error:
        line = str(error.object.count(b"\n", 0, error.start) + 1)
        raise Malformed(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise Malformed(f"{path}: {str(error).splitlines()[0]}") from None
    except OmegaConfBaseException as error:
        place = Layer(path, {}, lines).place(*str(error.full_key).split("."))
        raise Malformed(f"{place}: {str(error).splitlines()[0]}") from None
    return Layer(path, values or {}, lines)
