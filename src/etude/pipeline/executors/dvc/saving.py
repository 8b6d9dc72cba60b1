"""Writes changed values into params.yaml, and keeps its comments and its layout."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import OmegaConfBaseException
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from etude.config.layers import read_layer
from etude.pipeline.executors.dvc.overrides import read_value
from etude.schema.errors import Unsupported
from etude.schema.files import atomic
from etude.schema.records import Json


def save_params(path: Path, values: Json) -> None:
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
    """On its key's line, where the key's comment is."""
    if isinstance(value, str):
        with suppress(yaml.YAMLError, OmegaConfBaseException):
            if read_value(value) == value:
                return value
        return DoubleQuotedScalarString(value)
    if not isinstance(value, dict | list):
        return value
    node: Any = (
        CommentedMap({key: _inline(item) for key, item in value.items()})
        if isinstance(value, dict)
        else CommentedSeq(map(_inline, value))
    )
    node.fa.set_flow_style()
    return node
