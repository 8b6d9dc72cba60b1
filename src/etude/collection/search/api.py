"""`@etude.algorithm`: a user's own search, in a stage or as a process of its own."""

import inspect
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

from etude.chat.conversations import to_conversations
from etude.collection.search.replay import ReplayingStore
from etude.config import environment
from etude.data.dataset import Source, rows_of
from etude.schema.errors import UnknownName
from etude.schema.records import Json, Rollout
from etude.schema.resources import LLM, Resource
from etude.schema.search import SearchStore
from etude.store.client import open_store
from etude.store.interface import Store
from etude.store.types import DEFAULT_QUEUE
from etude.utils.loops import run_to_end
from etude.utils.signatures import wanted_arguments


class Algorithm(Protocol):
    def __call__(self, *arguments: Any, **named: Any) -> Any: ...

    def run(
        self,
        store: Store | str | os.PathLike[str] | None = None,
        *,
        tasks: Source,
        held_out: Source | None = None,
        resources: Mapping[str, Resource] | None = None,
        options: Mapping[str, Any] | None = None,
        queue: str = DEFAULT_QUEUE,
    ) -> dict[str, Resource]:
        """Runs it here, against a store that has runners. Returns the newest resources."""


def algorithm(function: Callable[..., Any]) -> Algorithm:
    """Marks a function, sync or async, as an algorithm, and checks its parameters.

    It is passed those that it names of `store`, `tasks`, `held_out`, `resources`, `adapter`, `llm`
    and `options`, and any resource or auxiliary model that it names with the annotation
    `PromptTemplate` or `LLM`. What it publishes last, or returns, is the next version's.
    """
    wanted_arguments(function, "algorithm")
    vars(function)["run"] = partial(_run_alone, function)
    return cast(Algorithm, function)


def call_algorithm(
    function: Callable[..., Any],
    store: SearchStore,
    tasks: list[Json],
    held_out: list[Json],
    models: Mapping[str, LLM],
    options: Mapping[str, Any],
) -> None:
    resources = store.resources()
    offered: Json = {
        **resources,
        **models,
        "store": store,
        "tasks": tasks,
        "held_out": held_out,
        "resources": resources,
        "adapter": partial(_conversations, store),
        "options": dict(options),
    }
    wanted = wanted_arguments(function, "algorithm", [*resources, *models])
    if "llm" in wanted and "llm" not in offered:
        raise UnknownName("the algorithm names `llm`, but there is no resource of that name.")
    result = function(**{name: offered[name] for name in wanted})
    if inspect.iscoroutine(result):
        result = run_to_end(result)
    if result is not None:
        store.publish(result)


def _conversations(store: SearchStore, rollouts: Iterable[Rollout | str]) -> list[Json]:
    ids = [rollout.rollout_id if isinstance(rollout, Rollout) else rollout for rollout in rollouts]
    return [
        conversation
        | {key: getattr(found.rollout, key) for key in ("rollout_id", "task", "reward")}
        for found in store.transcripts(ids)
        for conversation in to_conversations(found.calls)
    ]


def _run_alone(
    function: Callable[..., Any],
    store: Store | str | os.PathLike[str] | None = None,
    *,
    tasks: Source,
    held_out: Source | None = None,
    resources: Mapping[str, Resource] | None = None,
    options: Mapping[str, Any] | None = None,
    queue: str = DEFAULT_QUEUE,
) -> dict[str, Resource]:
    environment.load_env_file(Path())
    training = [row.values for row in rows_of(tasks)]
    apart = [] if held_out is None else [row.values for row in rows_of(held_out)]
    pattern = Rollout(secrets.token_hex(8), "", "", "", "train", 0, secrets.randbits(63), {})
    with (
        nullcontext(store)
        if isinstance(store, Store)
        else open_store(store or environment.store_url()) as opened
    ):
        searched = ReplayingStore(
            opened, queue, opened.resources() | dict(resources or {}), pattern
        )
        call_algorithm(function, searched, training, apart, {}, options or {})
        return searched.resources()
