import array
import collections
import datetime
import decimal
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.interpolate
import scipy.sparse
import torch

from etude.runner.fingerprint import fingerprint_object


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def layer(n):
    made = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(made.weight, n)
    return made


def in_the_middle(n):
    """Where a printed array has only dots."""
    return np.where(np.arange(5000) == 2500, n, 0)


DATA = {
    "array": in_the_middle,
    "objects": lambda n: np.array([f"text {n}", None], dtype=object),
    "view": lambda n: np.arange(20).reshape(4, 5)[:, n],
    "scalar": np.int32,
    "frame": lambda n: pd.DataFrame({"a": in_the_middle(n), "b": "text"}),
    "texts": lambda n: pd.Series([f"text {n}"], index=["key"]),
    "categories": lambda n: pd.Series([f"kind {n}"], dtype="category"),
    "table": lambda n: pa.table({"a": [n]}),
    "sparse": lambda n: scipy.sparse.csr_matrix([[0, n]]),
    "tensor": lambda n: torch.tensor(n, dtype=torch.bfloat16),
    "layer": layer,
    "fitted": lambda n: scipy.interpolate.interp1d([0, 1], [0, n]),
    "bytes": lambda n: bytearray([n]),
    "typed": lambda n: array.array("i", [n]),
    "queue": lambda n: collections.deque([n]),
    "date": lambda n: datetime.date(2026, 1, n),
    "decimal": decimal.Decimal,
    "range": range,
    "namespace": lambda n: types.SimpleNamespace(n=n),
    "read-only": lambda n: types.MappingProxyType({"n": n}),
    "slots": Slotted,
}


@pytest.mark.parametrize("kind", DATA)
def test_data_that_an_agent_uses_counts_by_its_content(kind):
    def fingerprint(n):
        data = DATA[kind](n)
        return fingerprint_object(lambda task: data).digest

    assert fingerprint(1) == fingerprint(1) != fingerprint(2)


def test_looking_something_up_is_no_edit():
    frame, rng = pd.DataFrame({"a": [1, 2]}, index=["x", "y"]), np.random.default_rng(0)

    def agent(task):
        return frame.loc["x", "a"] + frame.a.sum() + rng.random()

    before = fingerprint_object(agent).digest
    agent({})
    assert fingerprint_object(agent).digest == before
