"""Settings that come from the environment, and the project's .env file."""

import io
import os
from pathlib import Path

from dotenv import load_dotenv
from dotenv.parser import parse_stream

from etude.schema.errors import Conflict, InvalidValue, Malformed, UnknownName, suggest
from etude.schema.text import read_text

DEFAULT_HOST = "127.0.0.1"
DEFAULT_STORE_PORT = 4747
TOKEN_VARIABLE = "ETUDE_TOKEN"

_ROLES = ("both", "trainer", "runner")


def home(root: Path) -> Path:
    """The project's folder, also while `dvc exp run --temp` works in a copy that it will delete."""
    original = Path(os.environ.get("DVC_ROOT", root)).resolve()
    return original if root.resolve().is_relative_to(original / ".dvc") else root.resolve()


def load_env_file(root: Path) -> None:
    """Loads the project's .env. Variables that are already set win."""
    try:
        # A key may hold ${, which would be taken for a variable and dropped.
        load_dotenv(stream=io.StringIO(_read_env_file(root)), interpolate=False)
    except UnicodeEncodeError:
        problem = "holds characters that this locale lacks. Use a UTF-8 one."
        raise Malformed(f"{home(root) / '.env'} {problem}") from None


def names_in_env_file(root: Path) -> list[str]:
    return [line.key for line in parse_stream(io.StringIO(_read_env_file(root))) if line.key]


def _read_env_file(root: Path) -> str:
    # No message shows a line, which may hold a secret.
    path = home(root) / ".env"
    if not path.is_file():
        return ""
    text, values = read_text(path), dict[str, str | None]()
    for binding in parse_stream(io.StringIO(text)):
        written = binding.original.string
        blank_lines = written[: len(written) - len(written.lstrip())].count("\n")
        place = f"{path}, line {binding.original.line + blank_lines}"
        if binding.error or (binding.key and binding.value is None):
            raise Malformed(f"{place}: expected NAME=value, with any quotes closed.")
        if binding.key and values.setdefault(binding.key, binding.value) != binding.value:
            raise Conflict(f"{place}: {binding.key} has another value above. Keep one.")
    return text


def role() -> str:
    chosen = os.environ.get("ETUDE_ROLE") or "both"
    if chosen not in _ROLES:
        raise UnknownName(f"ETUDE_ROLE is '{chosen}'. {suggest(chosen, _ROLES)}")
    return chosen


def host(given: str | None = None) -> str:
    return given or os.environ.get("ETUDE_HOST") or DEFAULT_HOST


def store_port(given: int | None = None) -> int:
    if given is not None:
        return given
    port = os.environ.get("ETUDE_PORT") or str(DEFAULT_STORE_PORT)
    if not (port.isdecimal() and int(port) < 2**16):
        raise InvalidValue(f"ETUDE_PORT is '{port}'. Give a port's number, up to 65535.")
    return int(port)


def separate_store(given: str | None = None) -> str | None:
    """The URL of an `etude store`, if one is named."""
    return given or os.environ.get("ETUDE_STORE") or None


def store_url(given: str | None = None) -> str:
    """Where a runner finds its work."""
    address = DEFAULT_HOST if host() in ("0.0.0.0", "::") else host()
    return separate_store(given) or origin(address, store_port())


def origin(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def token() -> str | None:
    return os.environ.get(TOKEN_VARIABLE) or None
