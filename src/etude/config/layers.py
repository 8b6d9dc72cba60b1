"""YAML files as layers of settings that remember where each key was written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from etude.schema.errors import InputError
from etude.schema.records import Json

Key = tuple[str, ...]


@dataclass(frozen=True)
class Layer:
    path: Path | str  # or what else the user wrote them in
    values: Json
    lines: dict[Key, int]

    def place(self, *key: str) -> str:
        """The file and line of `key`, or of its nearest ancestor that was written here."""
        while key and key not in self.lines:
            key = key[:-1]
        return f"{self.path}, line {self.lines[key]}" if key else str(self.path)

    def below(self, *prefix: str) -> "Layer":
        """The mapping at `prefix`, as a layer of its own."""
        values = self.values
        for name in prefix:
            values = values[name]
        size = len(prefix)
        lines = {key[size:]: line for key, line in self.lines.items() if key[:size] == prefix}
        return Layer(self.path, values, lines)


def read_layer(path: Path) -> Layer:
    try:
        text = path.read_text(encoding="utf-8-sig")
        node = yaml.compose(text, Loader=yaml.SafeLoader)
        if node is not None and not isinstance(node, yaml.MappingNode):
            raise InputError(f"{path}: expected settings in the form `key: value`.")
        values: Any = OmegaConf.to_container(OmegaConf.create(text))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Run this in the project's folder.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{path}: {str(error).splitlines()[0]}") from None
    return Layer(path, values, _key_lines(node, ()))


def _key_lines(node: yaml.Node | None, prefix: Key) -> dict[Key, int]:
    lines: dict[Key, int] = {}
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            key = (*prefix, str(name.value))
            lines[key] = name.start_mark.line + 1
            lines |= _key_lines(value, key)
    return lines
