"""Masks secrets, and what settings took from the environment, in text that is saved or shown."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from etude.schema.errors import InvalidValue, MissingValue
from etude.schema.variables import is_distinctive, not_set, reference_to, variables_read

Value = TypeVar("Value")
_Variables = tuple[tuple[str, str], ...]
_Masks = dict[str, str]  # what to write in place of each text

KEY_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
MASK = "[secret]"

_SECRET_NAME = re.compile(
    r"(?:PASSWORD|PASSWD|PASSPHRASE|_PWD"
    r"|(?:^|_)(?:(?:API|ACCESS|AUTH|PRIVATE|SECRET)_?KEY|TOKEN|SECRET|PASS|PAT|CREDENTIALS?))$",
    re.IGNORECASE,
)
# Such a variable may hold a secret, but as well a column's name or a file's in a bucket.
_KEY_NAME = re.compile(r"(?:^|_)KEY$", re.IGNORECASE)
# As in OPENAI_API_KEY_2 and SECRET_KEY_BASE, but not TOKEN_FILE.
_SUFFIXED_NAME = re.compile(
    r"(?:^|_)(?:KEY|TOKEN|SECRET|PASSWORD)_(?!(?:\w*_)?(?:FILE|PATH|DIR|URL|URI|NAME|ID)$)",
    re.IGNORECASE,
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z0-9]{12})(?!.*\.[a-z]{2,7}$)\S{16,}")
# In a URL, and in a connection string or JSON. A key there, or in a header, must look random.
_PASSWORD = re.compile(
    r"://[^\s/:]*:(?!\d+[/,])((?:(?!://)\S)+)@"
    r"""|(?:password|passwd|pwd)["']?\s*[=:]\s*(?:"(.+?)"|'(.+?)'|([^\s;&,}]+))"""
    r"|://([\w-]{20,})@"
    r"""|(?:(?:key|token|secret)["']?\s*[=:]\s*["']?|bearer(?: |%20))"""
    r"(?=[\w+/-]*\d)(?=[\w+/-]*[a-z0-9]{12})([\w+/=-]{16,}(?:\.[\w-]{8,})*)(?![\w+/=.-])",
    re.IGNORECASE,
)
_SHORTEST_WORD = 6
_known_variables: set[str] = set()


def reveal(reference: str | None) -> str | None:
    """The key that a setting such as `${oc.env:NAME}` stands for."""
    if reference is None:
        return None
    name = KEY_REFERENCE.sub(r"\1", reference)
    if not (key := os.environ.get(name, "").strip()):
        raise MissingValue(not_set(name))
    if not (key.isascii() and key.isprintable()):
        raise InvalidValue(f"the variable {name} holds characters that no key has. Copy it again.")
    _known_variables.add(name)
    return key


def secret_variables() -> dict[str, str]:
    """The variables that a setting names as a key, are named as one, or hold a password."""
    return {name: value.strip() for name, value in os.environ.items() if _secrets_in(name, value)}


def _is_secret(name: str, value: str) -> bool:
    is_named = name in _known_variables or _SECRET_NAME.search(name)
    may_be_key = _KEY_NAME.search(name) or _SUFFIXED_NAME.search(name)
    is_random_key = may_be_key and _RANDOM.fullmatch(value.strip())
    return bool(is_named or is_random_key) and is_distinctive(value)


def _passwords(value: str) -> Iterator[str]:
    for found in _PASSWORD.finditer(value):
        password = found[found.lastindex or 0]
        # An @ may be the password's own, or lie in the URL's path.
        for candidate in (password, password.partition("@")[0]):
            yield from (candidate, unquote(candidate))


def _secrets_in(name: str, value: str) -> set[str]:
    passwords = set(filter(is_distinctive, _passwords(value)))
    return passwords | {value.strip()} if _is_secret(name, value) else passwords


def _spellings(text: str) -> set[str]:
    """The ways in which JSON, a `repr` and a URL write it."""
    whole = text.encode(errors="replace")
    return {text, json.dumps(text)[1:-1], repr(text)[1:-1], quote(whole, safe="")}


class Redactor:
    """Masks the environment's secrets, as they are when it is made. No model reads them."""

    def __init__(self, secrets: Iterable[str] | None = None) -> None:
        variables = [*os.environ.items(), *variables_read().items()] if secrets is None else []
        self._secrets = set(secrets or ()).union(*(_secrets_in(*each) for each in variables))
        self._masks = {form: MASK for secret in self._secrets for form in _spellings(secret)}

    def also(self, *keys: str) -> "Redactor":
        return Redactor(self._secrets | set(filter(is_distinctive, keys)))

    def __call__(self, value: Value) -> Value:
        """Text, or anything that JSON can hold, with every secret in it masked."""
        return _replaced(value, self._masks)


def concealed(value: Value, *, words: bool = True) -> Value:
    """A copy to save: no secrets, and each variable that a setting read as its reference.

    Without `words`, a value stays if it is short or an ordinary word, and may be there by chance.
    """
    read = tuple(variables_read().items())
    distinctive, short = _masks(tuple(os.environ.items()), read, frozenset(_known_variables))
    value = _replaced(value, distinctive)
    if words and short:
        pattern = re.compile(rf"(?<!\w)(?<!oc\.env:)(?!secret\])(?:{_any_of(short)})(?!\w)")
        value = map_text(value, partial(pattern.sub, lambda word: short[word[0]]))
    return value


def restored(value: Value) -> Value:
    """What was concealed as the model read it: with the variables that are no secrets."""
    read = variables_read().items()
    return _replaced(value, {reference_to(name): Redactor()(text) for name, text in read})


@lru_cache(1)
def _masks(variables: _Variables, read: _Variables, keys: frozenset[str]) -> tuple[_Masks, _Masks]:
    """The masks of distinctive values, and those of the rest."""
    found: _Masks = {}
    for name, value in (*read, *variables):
        found |= dict.fromkeys(passwords := [*_passwords(value)], MASK)
        may_be_key = _KEY_NAME.search(name) and is_distinctive(value)
        if name in keys or _SECRET_NAME.search(name) or _is_secret(name, value):
            found[value.strip()] = MASK
        elif (name, value) in read or passwords or may_be_key:
            # Also as it is after a Redactor has masked the password in it.
            for text in (value, _replaced(value, dict.fromkeys(_secrets_in(name, value), MASK))):
                found.setdefault(text.strip(), reference_to(name))
    texts = filter(is_distinctive, found)
    distinctive = {form: found[text] for text in texts for form in _spellings(text)}
    rest = found.keys() - distinctive.keys()
    return distinctive, {text: found[text] for text in rest if len(text) >= _SHORTEST_WORD}


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def _replaced(value: Value, masks: _Masks) -> Value:
    text = json.dumps(value, default=str) if masks else ""
    if not (found := [old for old in masks if json.dumps(old)[1:-1] in text]):
        return value
    pattern = re.compile(_any_of(found))
    replaced: Value = map_text(value, partial(pattern.sub, lambda old: masks[old[0]]), keys=True)
    return replaced


def map_text(value: Any, change: Callable[[str], str], *, keys: bool = False) -> Any:
    inner = partial(map_text, change=change, keys=keys)
    if isinstance(value, dict):
        return {inner(key) if keys else key: inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(inner, value)]
    return change(value) if isinstance(value, str) else value
