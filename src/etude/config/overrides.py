"""Overrides of params.yaml's values or number of versions: for one run, or saved into it."""

import copy
import io
import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from etude.config.compose import parents_of
from etude.config.interpolation import with_secrets_as_references
from etude.config.layers import Key, Layer, leaves, parse, read_layer
from etude.config.presets import DEFAULTS, interpret
from etude.schema.errors import InvalidValue, Malformed, Unsupported
from etude.schema.files import atomic
from etude.schema.records import Json

PARAMS_FILE = "params.yaml"


def read_overrides(words: Iterable[str]) -> Json:
    """Reads KEY=VALUE, where a value means what it would in params.yaml."""
    overrides: Json = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise Malformed(f"'{word}' is no override. Write KEY=VALUE, as in train.lr=1e-4.")
        overrides.pop(name, None)
        try:
            overrides[name] = read_value(text, tuple(name.split(".")))
        except (yaml.YAMLError, OmegaConfBaseException):
            raise Malformed(
                f"the override {name}: its value is not valid YAML. Put text in quotes that the "
                f"shell keeps, as in '{name}=\"a: b\"'."
            ) from None
    return overrides


def read_value(text: str, key: Key = ()) -> Any:
    parsed, _ = parse(f"value: {text}", key)
    OmegaConf.create(parsed)  # which checks each ${...}
    return parsed["value"]


def changed_params(root: Path, overrides: Mapping[str, Any], versions: int | None) -> Layer:
    """params.yaml, overridden. A mapping is merged into what is there; other values replace it."""
    params = read_layer(root / PARAMS_FILE)
    for name, given in with_secrets_as_references(dict(overrides)).items():
        if not all(key := tuple(name.split("."))):
            raise Malformed(f"the override '{name}' names no key. Write one such as train.lr.")
        for leaf, value in leaves(given, key) if isinstance(given, dict) else [(key, given)]:
            params = _set(params, leaf, value, root)
    return params if versions is None else _with_versions(params, versions)


def _set(params: Layer, key: Key, value: Any, root: Path) -> Layer:
    branch = values = copy.deepcopy(params.values)
    for size, name in enumerate(key[:-1], 1):
        branch[name] = _as_mapping(branch.get(name), key[:size], root)
        branch = branch[name]
    branch[key[-1]] = value
    lines = {known: line for known, line in params.lines.items() if known[: len(key)] != key}
    new = [key[:size] for size in range(1, len(key) + 1) if key[:size] not in lines]
    origins = params.origins | dict.fromkeys(new, f"the override {'.'.join(key)}")
    return replace(params, values=values, lines=lines | dict.fromkeys(new, 0), origins=origins)


def _as_mapping(written: Any, key: Key, root: Path) -> Json:
    """The section as a mapping, which keeps a preset that a bare name or the default chose."""
    if not written and key in (("task",), ("model",)):
        return {"preset": DEFAULTS[key[0]]}
    in_scope = key[2:] if key[0] == "versions" else key
    if isinstance(written, str) and len(in_scope) == 1 and key[-1] in DEFAULTS:
        return interpret(key[-1], written, root)
    # A copy, since a YAML alias may share it with another key.
    return dict(written) if isinstance(written, dict) else {}


def _with_versions(params: Layer, count: int) -> Layer:
    if type(count) is not int or count < 1:
        raise InvalidValue(f"versions must be a whole number above 0, not {count!r}.")
    written = params.values.get("versions")
    kept = list(parents_of(params))[:count] if written else []
    lines = {name: line for name, line in (written or {}).items() if name in kept}
    last = kept[-1] if kept else "v0"
    unused = (f"v{n}" for n in itertools.count(len(kept) + 1) if f"v{n}" not in kept)
    for name in itertools.islice(unused, count - len(kept)):
        lines[name], last = {"from": last}, name
    return replace(params, values=params.values | {"versions": lines})


def save_params(path: Path, values: Json) -> None:
    """Writes the changed values, and keeps the file's comments and layout."""
    if (before := read_layer(path).values) == values:
        return
    editor, text = YAML(), path.read_text(encoding="utf-8-sig")
    editor.preserve_quotes, editor.width = True, 1 << 16
    document = editor.load(text) or CommentedMap()
    _update(document, before, values)
    editor.dump(document, output := io.StringIO())
    with atomic(path.resolve()) as partial:
        partial.write_text(output.getvalue(), encoding="utf-8")
        if read_layer(partial).values != values:
            raise Unsupported(
                f"{path}: a YAML alias shares one of these values with another key, so they "
                "cannot be saved. Edit the file yourself."
            )


def _update(document: Any, before: Json, after: Json) -> None:
    for key in before.keys() - after.keys():
        del document[key]
    for key, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            _update(document[key], before[key], value)
        elif key not in before or before[key] != value:
            document[key] = _inline(value)


def _inline(value: Any) -> Any:
    """The value as it is written on its key's line, where the key's comment is."""
    if isinstance(value, str):
        with suppress(yaml.YAMLError, OmegaConfBaseException):
            if read_value(value) == value:
                return value
        return DoubleQuotedScalarString(value)
    if isinstance(value, dict):
        node: Any = CommentedMap({key: _inline(item) for key, item in value.items()})
    elif isinstance(value, list):
        node = CommentedSeq(map(_inline, value))
    else:
        return value
    node.fa.set_flow_style()
    return node
