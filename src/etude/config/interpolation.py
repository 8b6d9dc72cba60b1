"""Finds the settings that come from the environment, however many interpolations lie between."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException
from omegaconf.resolvers import oc

from etude.config.layers import Key, value_at
from etude.config.secrets import map_text, secret_variables
from etude.config.section import EnvReferenceError
from etude.schema import variables
from etude.schema.errors import InputError
from etude.schema.records import Json
from etude.schema.variables import interpolation, reads_variables, referring, with_resolvers

_DEFERRED = ("env", "decode", "create")
# Characters for private use, which stand for a call while OmegaConf resolves all the rest.
_PLACEHOLDER = "\U0010fff0\\d+\U0010fff1"


def references_in(written: Any, resolved: Any, skipped: re.Pattern[str]) -> dict[Key, str]:
    """An interpolation for each such setting, which gives its value and names no other."""
    values = {
        key: value_at(resolved, key)
        for key, text in _leaves(written)
        if "${" in text and not skipped.fullmatch(".".join(_as_text(key)))
    }
    return references_at(written, values)


def references_at(written: Any, values: dict[tuple[Any, ...], Any]) -> dict[Key, str]:
    """The references of some interpolations in `written`, given what they resolve to."""
    if not any(reads_variables(text) for _, text in _leaves(written)):
        return {}
    deferring = map_text(written, lambda text: with_resolvers(text, "etude.defer", *_DEFERRED))
    found, tree = {}, None
    for key, value in values.items():
        if reads_variables(text := value_at(written, key)) and _gives(text, value):
            found[_as_text(key)] = text
            continue
        try:
            traced = _trace(tree := tree or OmegaConf.create(deferring), key)
        except OmegaConfBaseException:
            raise EnvReferenceError(_as_text(key)) from None
        for below, reference in traced.items():
            if not _gives(reference, value_at(value, below)):
                raise EnvReferenceError(_as_text(key))
            found[_as_text((*key, *below))] = reference
    return found


def with_secrets_as_references(values: Json) -> Json:
    """Settings in which a secret that Python or a shell put there is its variable again."""
    secrets = {name: text for name, text in secret_variables().items() if os.environ[name] == text}

    def refer(text: str) -> str:
        return text if "${" in text else referring(text, secrets) or text

    # In `gate`, a reference inside longer text would not be read.
    return {
        name: part if name.partition(".")[0] == "gate" else map_text(part, refer)
        for name, part in values.items()
    }


@dataclass
class _Calls:
    """Resolver calls that were put off, by their placeholders."""

    texts: dict[str, str] = field(default_factory=dict)
    # These pick another setting, as in ${urls.${oc.env:STAGE}}, and so must be made at once.
    selectors: set[str] = field(default_factory=set)

    def written(self, text: str, quote: str = "") -> str:
        return interpolation(text, _PLACEHOLDER, self.texts.__getitem__, quote)

    def argument(self, value: object) -> str:
        if value is None:
            return "null"
        is_bare = re.fullmatch(rf"{_PLACEHOLDER}|(?!null$)[A-Za-z_]\w*", str(value))
        return self.written(str(value), "" if is_bare else "'")


_calls: ContextVar[_Calls] = ContextVar("calls")


def _defer(resolver: str, *arguments: Any, _parent_: Any, _node_: Any) -> Any:
    calls, given = _calls.get(), arguments[0]
    if resolver != "env" and not (isinstance(given, str) and re.search(_PLACEHOLDER, given)):
        is_decode = resolver == "decode"
        return oc.decode(given, _parent_, _node_) if is_decode else oc.create(given, _parent_)
    text = f"${{oc.{resolver}:{','.join(map(calls.argument, arguments))}}}"
    if text in calls.selectors:
        return variables.resolve(text)
    calls.texts[placeholder := f"\U0010fff0{len(calls.texts)}\U0010fff1"] = text
    return placeholder


for _name in _DEFERRED:
    OmegaConf.register_new_resolver(f"etude.defer.{_name}", partial(_defer, _name), replace=True)


def _trace(tree: Any, key: tuple[Any, ...]) -> dict[tuple[Any, ...], str]:
    """The references in the setting's value, which is a list or a mapping if it copies one."""
    _calls.set(calls := _Calls())
    while True:
        try:
            if OmegaConf.is_config(value := value_at(tree, key)):
                value = OmegaConf.to_container(value, resolve=True)
        except InterpolationKeyError as error:
            selectors = {calls.texts[found] for found in re.findall(_PLACEHOLDER, str(error))}
            if selectors <= calls.selectors:
                raise
            calls.selectors |= selectors
        else:
            deferred = [leaf for leaf in _leaves(value) if re.search(_PLACEHOLDER, leaf[1])]
            return {below: calls.written(text) for below, text in deferred}


def _gives(reference: str, value: object) -> bool:
    with suppress(InputError):
        return bool(variables.resolve(reference) == value)
    return False


def _leaves(value: Any, key: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*key, name))
    elif isinstance(value, str):
        yield key, value


def _as_text(key: tuple[Any, ...]) -> Key:
    return tuple(map(str, key))
