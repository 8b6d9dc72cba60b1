"""Fills the templates in. Every value is escaped, and the policy lets only the one style apply."""

import base64
import hashlib
from collections.abc import Callable
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from etude.gate.contest import title
from etude.gate.rule import alpha_at
from etude.schema.display import printable

_TEMPLATES = Path(__file__).with_name("templates")


def render(**values: object) -> str:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "called": title,
        "confidence": lambda try_number: f"{100 * (1 - alpha_at(try_number)):.6g}"[:6] + "%",
        "count": "{:,}".format,
        "duration": _duration,
        "figure": lambda value: f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}",
        "gain": _number("+.3f"),
        "percent": "{:.2f}%".format,
        "reward": _number(".3f"),
        "tick": _number("g"),
        "with_code": _with_code,
    }
    style = (_TEMPLATES / "style.css").read_text(encoding="utf-8")
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    page = environment.get_template("page.html")
    return page.render(values, style=Markup(style), style_hash=style_hash)


def _number(form: str) -> Callable[[float], str]:
    return lambda value: format(value, form).replace("-", "\N{MINUS SIGN}")


def _visible(value: object) -> object:
    """A control character would be lost, and half a surrogate pair cannot be written at all."""
    if not isinstance(value, str):
        return value
    return Markup(printable(value)) if isinstance(value, Markup) else printable(value)


def _with_code(sentence: str) -> Markup:
    """Etude's messages put commands between backticks."""
    parts = enumerate(sentence.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(p) if n % 2 else p for n, p in parts)


def _duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.{int(seconds < 10)}f} s"
    if (whole := round(seconds)) < 3600:
        return "{} min {} s".format(*divmod(whole, 60))
    return "{} h {} min".format(*divmod(round(seconds / 60), 60))
