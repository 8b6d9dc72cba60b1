"""YAML files as layers of settings that remember where each key was written."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from etude.schema.errors import Inaccessible, Malformed, NotFound
from etude.schema.limits import MAX_NESTING, MAX_SETTINGS, TOO_DEEP
from etude.schema.records import Json

Key = tuple[str, ...]
_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
# YAML 1.1 has 010 for 8, and 1:30 for 90.
_OTHER_BASE = re.compile(r"[-+]?0[\d_]+|.*:.*")
# No type says here whether `no` is a word or false.
_UNTYPED_SECTIONS = {"options"}


def parse(text: str, key: Key = ()) -> tuple[Any, dict[Key, int]]:
    """The value, which stands at `key`, and the line of each key in it. It raises YAMLError."""
    loader, lines, counter = yaml.SafeLoader(text), dict[Key, int](), count(1)

    def visit(node: yaml.Node, key: Key, depth: int) -> None:
        if next(counter) > MAX_SETTINGS:
            raise _problem(node, f"it may hold at most {MAX_SETTINGS:,} values")
        if depth > MAX_NESTING:
            raise _problem(node, TOO_DEEP)
        if isinstance(node, yaml.MappingNode):
            _check_keys(loader, node)
            for name, value in node.value:
                lines[(*key, name.value)] = name.start_mark.line + 1
                visit(value, (*key, name.value), depth + 1)
        elif isinstance(node, yaml.SequenceNode):
            for at, item in enumerate(node.value):
                visit(item, (*key, str(at)), depth + 1)
        elif isinstance(node, yaml.ScalarNode):
            if node.style is None:
                _retag(node, key)
            _check_scalar(loader, node)

    try:
        if (root := loader.get_single_node()) is None:
            return None, {}
        visit(root, key, 0)
        return loader.construct_document(root), lines
    except RecursionError:
        raise yaml.MarkedYAMLError(problem=TOO_DEEP) from None
    except yaml.scanner.ScannerError as error:
        if "'\\t'" in str(error.problem):
            error.problem = "it has a tab, where YAML takes only spaces"
        raise


def _check_keys(loader: yaml.SafeLoader, mapping: yaml.MappingNode) -> None:
    seen: dict[str, int] = {}
    for name, _ in mapping.value:
        if not isinstance(name, yaml.ScalarNode):
            raise _problem(name, "a key must be a name. Put text that starts with { in quotes")
        if name.value in seen:
            raise _problem(name, f"the key {name.value} is on line {seen[name.value]} too")
        if name.tag == _TAG + "merge":
            continue
        seen[name.value] = name.start_mark.line + 1
        if name.tag == _TAG + "bool" or _is_a_guess(name):
            name.tag = _TAG + "str"
        _check_scalar(loader, name)


def _check_scalar(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> None:
    try:
        loader.construct_object(node)
    except (ValueError, LookupError, AttributeError):
        raise _problem(node, f"`{node.value:.40}` is no {node.tag.removeprefix(_TAG)}") from None


def _is_a_guess(node: yaml.ScalarNode) -> bool:
    if (kind := node.tag.removeprefix(_TAG)) in ("int", "float"):
        return bool(_OTHER_BASE.fullmatch(node.value))
    return kind in ("timestamp", "value")


def _retag(node: yaml.ScalarNode, key: Key) -> None:
    kind, text = node.tag.removeprefix(_TAG), node.value
    if kind == "bool" and text.lower() not in ("true", "false") and _UNTYPED_SECTIONS & {*key}:
        raise _problem(node, f'`{text}` may be a word or a switch. Write "{text}", true or false')
    if _is_a_guess(node):
        node.tag = _TAG + "str"
    elif _EXPONENT.fullmatch(text):
        node.tag = _TAG + "float"


def _problem(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


@dataclass(frozen=True)
class Layer:
    """One file's settings, with the line where each key was written."""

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
        size = len(prefix)
        lines = {key[size:]: line for key, line in self.lines.items() if key[:size] == prefix}
        origins = {key[size:]: text for key, text in self.origins.items() if key[:size] == prefix}
        return Layer(self.path, value_at(self.values, prefix), lines, origins=origins)

    def without(self, *keys: str) -> "Layer":
        return replace(self, values=without(self.values, *keys))


def value_at(values: Any, key: tuple[Any, ...]) -> Any:
    for name in key:
        values = values[name]
    return values


def without(values: Json, *keys: str) -> Json:
    return {key: value for key, value in values.items() if key not in keys}


def leaves(values: Mapping[Any, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in values.items():
        key = (*prefix, str(name))
        yield from leaves(value, key) if isinstance(value, dict) else [(key, value)]


def nested(dotted: Mapping[str, Any]) -> Json:
    """Dotted names as nested mappings. Of two where one lies under the other, the later wins."""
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
            change = f"{'.'.join(key)} to {shown(values[key])}, over the {shown(value)}"
            yield f"{upper.place(*key)} sets {change} of {lower.place(*key)}."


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
