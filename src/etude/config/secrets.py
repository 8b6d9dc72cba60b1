"""Keeps secrets out of all that is saved or shown. Settings hold only the name of a variable."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from etude.schema.errors import InputError

Value = TypeVar("Value")

KEY_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
MASK = "[secret]"

_SECRET_NAME = re.compile(r"(?:^|_)(?:API)?(?:KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_known_variables: set[str] = set()


def reveal(reference: str | None) -> str | None:
    """The key that a setting such as `${oc.env:NAME}` stands for."""
    if reference is None:
        return None
    name = KEY_REFERENCE.sub(r"\1", reference)
    if not (key := os.environ.get(name, "").strip()):
        raise InputError(f"the variable {name} is not set. Set it in the environment or in .env.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the variable {name} holds characters that no key has. Copy it again.")
    _known_variables.add(name)
    return key


def secret_variables() -> dict[str, str]:
    """Those that a setting names as a key, and those whose name says so."""
    return {
        name: value.strip()
        for name, value in os.environ.items()
        if (name in _known_variables or _SECRET_NAME.search(name)) and _is_distinctive(value)
    }


def _is_distinctive(value: str) -> bool:
    """Masking a placeholder, such as "password", would change ordinary text."""
    is_words = re.fullmatch(r"[A-Za-z _-]*", value) is not None
    return len(value.strip()) >= (20 if is_words else 8)


class Redactor:
    """Masks the environment's secrets, as they are when it is made."""

    def __init__(self, secrets: Iterable[str] | None = None) -> None:
        self._secrets = set(secret_variables().values() if secrets is None else secrets)

    def also(self, *keys: str) -> "Redactor":
        return Redactor(self._secrets | set(filter(_is_distinctive, keys)))

    def __call__(self, value: Value) -> Value:
        """Text, or anything that JSON can hold, with every secret in it masked."""
        text = json.dumps(value)
        found = [secret for secret in self._secrets if json.dumps(secret)[1:-1] in text]
        masked: Value = _mask(value, sorted(found, key=len, reverse=True)) if found else value
        return masked


def _mask(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    elif isinstance(value, dict):
        return {_mask(key, secrets): _mask(item, secrets) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        return [_mask(item, secrets) for item in value]
    return value
