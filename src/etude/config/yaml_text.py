"""YAML to values, without the guesses of YAML 1.1 that change what was typed."""

import re
from itertools import count
from typing import Any

import yaml

from etude.schema.limits import MAX_NESTING, MAX_SETTINGS, TOO_DEEP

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
