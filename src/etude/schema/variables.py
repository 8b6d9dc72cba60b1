"""References to environment variables, such as `${oc.env:NAME}`, saved in place of values."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from etude.schema.errors import MissingValue

# In saved JSON, the key that marks references as such.
FROM_ENVIRONMENT = "from_environment"

_CALL = re.compile(r"(?<!\\)((?:\\\\)*\$\{)\s*oc\.(\w+)\s*:")
_read: dict[str, str] = {}


def not_set(name: str) -> str:
    return f"the variable {name} is not set. Set it in the environment or in .env."


def unset_variable(error: Exception) -> str | None:
    """The message for an error of OmegaConf's, if an unset variable caused it."""
    found = re.search(r"Environment variable '(.*)' not found", str(error))
    return not_set(found[1]) if found else None


def reference_to(name: str) -> str:
    return f"${{oc.env:{name}}}"


def reads_variables(text: str) -> bool:
    return any(call[2] == "env" for call in _CALL.finditer(text))


def variables_read() -> dict[str, str]:
    """The variables that this process has resolved a reference to."""
    return dict(_read)


def note_read(variables: Mapping[str, str]) -> None:
    _read.update(variables)


def forget_read() -> None:
    _read.clear()


def resolve(reference: str) -> Any:
    """The value of an OmegaConf interpolation that refers to no other setting."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if not OmegaConf.has_resolver("etude.read.env"):
        OmegaConf.register_new_resolver("etude.read.env", _read_variable, replace=True)
    try:
        holder = OmegaConf.create([with_resolvers(reference, "etude.read", "env")])
        values: Any = OmegaConf.to_container(holder, resolve=True)
    except OmegaConfBaseException as error:
        # OmegaConf's message may quote the value.
        problem = unset_variable(error) or f"{reference} cannot be read from the environment."
        raise MissingValue(problem) from None
    return values[0]


def _read_variable(name: str, *default: object) -> str | None:
    from omegaconf.resolvers import oc

    if name in os.environ:
        _read[name] = os.environ[name]
    return oc.env(name, *default)


def with_resolvers(text: str, family: str, *names: str) -> str:
    """`text` with these resolvers renamed, since OmegaConf's are shared with the user's code."""
    return _CALL.sub(lambda c: f"{c[1]}{family}.{c[2]}:" if c[2] in names else c[0], text)


def interpolation(text: str, pattern: str, reference: Callable[[str], str], quote: str = "") -> str:
    """`text` in OmegaConf's grammar, with each match of `pattern` as its reference."""
    pieces, special = re.split(f"({pattern})", text), rf"\$\{{|{quote}" if quote else r"\$\{"
    for at in range(0, len(pieces), 2):
        literal = re.sub(rf"(\\*)({special})", r"\1\1\\\2", pieces[at])
        is_open = quote or at + 1 < len(pieces)
        pieces[at] = re.sub(r"\\+\Z", r"\g<0>\g<0>", literal) if is_open else literal
    pieces[1::2] = map(reference, pieces[1::2])
    return quote + "".join(pieces) + quote


def referring(text: str, variables: Mapping[str, str]) -> str | None:
    """An interpolation that gives `text`, if that holds the value of any of these variables."""
    names = {value: name for name, value in variables.items() if value in text}
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return interpolation(text, pattern, lambda found: reference_to(names[found])) if names else None


def is_distinctive(value: str) -> bool:
    """Whether ordinary text is unlikely to hold it by chance, as it may "password" or 0.00125."""
    is_ordinary = re.fullmatch(r"[A-Za-z _-]*|-?\d*\.\d+(e-?\d+)?", value) is not None
    return len(value.strip()) >= (20 if is_ordinary else 8)


def fingerprint(reference: str, value: object) -> str:
    """A hash of the value. It is slow on purpose, since the value may be a weak password."""
    return _scrypt(json.dumps(value, default=str), json.dumps(reference))


@cache
def _scrypt(value: str, salt: str) -> str:
    # The salt is no random one, because every clone and every runner must get the same result.
    cost = {"n": 2**16, "r": 8, "p": 1, "maxmem": 2**27}
    return hashlib.scrypt(value.encode(), salt=salt.encode(), dklen=8, **cost).hex()
