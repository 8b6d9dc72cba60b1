"""The store's operations as JSON. Their annotations are the protocol, on both sides."""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, create_model

from etude.rollouts.store.interface import Store

PREFIX = "/store"


@dataclass(frozen=True)
class Operation:
    signature: inspect.Signature
    arguments: type[BaseModel]
    result: TypeAdapter[Any]


@cache
def operation(name: str) -> Operation:
    signature = inspect.signature(getattr(Store, name))
    _, *parameters = signature.parameters.values()
    fields: dict[str, Any] = {
        p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters
    }
    arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
    result = TypeAdapter(signature.return_annotation)
    return Operation(signature.replace(parameters=parameters), arguments, result)


def plain(value: object) -> object:
    """For `json.dumps`, which unlike pydantic passes NaN and half characters on unchanged."""
    return vars(value)
