"""All that programs may rely on, one fact a line. Run it to write public.txt anew."""

import argparse
import dataclasses
import enum
import inspect
import re
import typing
from pathlib import Path
from types import SimpleNamespace

from pydantic import BaseModel

import etude
from etude.api.dev import Tryout
from etude.api.load import Frames
from etude.api.search import SearchFunction
from etude.api.tune import Tuned
from etude.cli.main import _parser
from etude.config.components import ComponentSettings
from etude.config.settings import Settings
from etude.gateway.recording import Gateway
from etude.pipeline import flows, run_stage
from etude.schema import tables
from etude.schema.records import Call, Span, Status
from etude.schema.transcripts import Transcript
from etude.serving.app import server_app
from etude.serving.router import Router
from etude.store.interface import OPERATIONS, Store
from etude.store.types import Attempt
from etude.store.wire import PREFIX

SNAPSHOT = Path(__file__).with_name("public.txt")
REPOSITORY = Path(__file__).parents[2]
RETURNED = (Attempt, Call, Frames, Span, Status, Store, Transcript, Tryout, Tuned)


def signature(function):
    """Without annotations, whose text depends on Python's version."""
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=found.empty) for parameter in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r" at 0x\w+", "", text)


def described(name, value):
    if isinstance(value, enum.EnumType):
        yield from (f"python {name} {member.value}" for member in value)
    elif isinstance(value, type):
        is_made_by_users = name.startswith("etude.") and inspect.isfunction(value.__init__)
        yield f"python {name}{signature(value) if is_made_by_users else ''}"
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        for member in {*vars(value), *(field.name for field in fields)}:
            method = getattr(value, member, None)
            if not member.startswith("_"):
                arguments = signature(method) if inspect.isfunction(method) else ""
                yield f"python {name}.{member}{arguments}"
    else:
        yield f"python {name}{signature(value)}"


def python():
    named = {f"etude.{name}": getattr(etude, name) for name in etude.__all__}
    named |= {f"etude.pipeline.flows.{n}": getattr(flows, n) for n in flows.__all__ if n != "flow"}
    named |= {"etude.pipeline.run_stage": run_stage} | {kind.__name__: kind for kind in RETURNED}
    named["Algorithm"] = SearchFunction  # what `etude.algorithm` returns
    for name, value in named.items():
        yield from described(name, value)


def commands():
    [choices] = [a.choices for a in _parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for name, parser in choices.items():
        yield f"command {name}"
        for action in parser._actions[1:]:
            word = " ".join(action.option_strings) or f"<{action.dest}>{action.nargs or ''}"
            yield f"command {name} {word} = {action.default}"
            yield from (f"command {name} {word} {choice}" for choice in action.choices or ())


def routes():
    model = SimpleNamespace(name="policy")
    app, _ = server_app(Router(), None, None)
    Gateway(None, "", model).add_routes(app)
    for route in app.routes:
        yield from (f"route {method} {route.path}" for method in route.methods - {"HEAD"})
    yield from (f"route POST {PREFIX}/{name}" for name in OPERATIONS)


def settings(section=Settings, prefix=""):
    for name, field in section.model_fields.items():
        yield f"setting {prefix}{name}"
        yield from within(field.annotation, prefix + name)


def within(kind, key):
    if isinstance(kind, type) and issubclass(kind, ComponentSettings):
        yield from (f"setting {key}.name: {name}" for name in kind.components())
        yield from settings(kind.all_keys(), f"{key}.")
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        yield from settings(kind, f"{key}.")
    elif typing.get_origin(kind) is typing.Literal:
        yield from (f"setting {key}: {choice}" for choice in typing.get_args(kind))
    else:
        for part in typing.get_args(kind):
            yield from within(part, f"{key}.*" if typing.get_origin(kind) is dict else key)


def files():
    for preset in REPOSITORY.glob("conf/*/*.yaml"):
        yield f"preset {preset.parent.name}: {preset.stem}"
    for name, table in vars(tables).items():
        if isinstance(table, tables.ParquetTable):
            yield from (f"column {name.lower()}.{f.name}: {f.type}" for f in table.schema)


def surface():
    return {*python(), *commands(), *routes(), *settings(), *files()}


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(surface())))
