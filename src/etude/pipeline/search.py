"""Runs APO or the user's own algorithm as a round, with the stage's model, store and runners."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import openai
from fastapi import FastAPI

from etude.algorithms.apo import Search
from etude.algorithms.rewriting import TooLong
from etude.config.algorithm import AlgorithmSettings
from etude.config.references import resolve_function
from etude.pipeline.budget import Budget
from etude.pipeline.hosting import stage_store
from etude.pipeline.plans import CollectPlan
from etude.pipeline.record import take_back, too_many_errors, write_queue
from etude.pipeline.staff import Policy, staffed
from etude.rollouts.gateway.recording import Gateway
from etude.rollouts.gateway.routes import add_serving_routes
from etude.rollouts.http import bypass_proxies
from etude.rollouts.search.api import call_algorithm
from etude.rollouts.search.journal import JournaledModel, read_journal
from etude.rollouts.search.replay import ReplayingStore
from etude.rollouts.store.interface import POLL_SECONDS, Store
from etude.schema.errors import InputError, PassingFault
from etude.schema.files import write_json, write_jsonl
from etude.schema.layout import QUESTIONS_FILE, SEARCH_FILE
from etude.schema.records import Json, Rollout, Task
from etude.schema.resources import LLM, write_resources

log = logging.getLogger(__name__)

_POLICY = "llm"


def search(
    plan: CollectPlan,
    policy: Policy,
    tasks: list[Task],
    pattern: Rollout,
    *,
    store_path: Path,
    out: Path,
    budget: Budget,
) -> list[Rollout]:
    """After an interruption it runs from its start, and gets what it had asked for at once."""
    journal, key = store_path.with_suffix(".journal"), secrets.token_hex(20)
    names: dict[str, str] = {}

    def add_routes(app: FastAPI, gateway: Gateway) -> None:
        for role, model in {_POLICY: gateway.policy, **gateway.auxiliary}.items():
            names[role] = model.name
            journaled = JournaledModel(model, role, journal, pattern.seed)
            add_serving_routes(app, journaled, key, f"/search/{role}")

    with stage_store(plan.runners, store_path) as (store, queue):
        take_back(store, queue)
        searched = ReplayingStore(
            store, queue, policy.resources, pattern, tasks, takes_models=False
        )
        watch = _Watch(store, queue, searched, plan.task.max_error_rate)
        with staffed(plan, policy, store, queue, budget, add_routes) as staff:
            bypass_proxies(staff.host)
            models = {r: LLM(f"{staff.address}/search/{r}/v1", n, key) for r, n in names.items()}
            done = _in_a_thread(_algorithm(plan.algorithm, searched, tasks, models, policy.root))
            try:
                while not done.done():
                    staff.tend()
                    watch.catch_up()
                    budget.check()
                    time.sleep(POLL_SECONDS)
                watch.catch_up()
                record = done.result()
                searched.cancel(
                    [r.rollout_id for r in store.query(queue=queue) if not r.status.is_final]
                )
                watch.finish()
            finally:
                searched.stopped.set()
        write_resources(out, searched.resources())
        write_jsonl(out / QUESTIONS_FILE, read_journal(journal))
        if record:
            write_json(out / SEARCH_FILE, record)
        if searched.resources() == policy.resources:
            log.warning("Warning: the search ended with the resources that it began with.")
        return write_queue(store, queue, out)


def _algorithm(
    settings: AlgorithmSettings,
    store: ReplayingStore,
    pool: list[Task],
    models: dict[str, LLM],
    root: Path,
) -> Callable[[], Json | None]:
    fields = [task.fields for task in pool]
    held_out, tasks = fields[: settings.held_out_tasks], fields[settings.held_out_tasks :]
    if settings.function:
        function = resolve_function(settings.function, root)
        return partial(call_algorithm, function, store, tasks, held_out, models, settings.options)
    critic = settings.critic or _POLICY
    critic_and_editor = [
        partial(_ask, models[name], role, settings.reply_tokens)
        for role, name in [("critic", critic), ("editor", settings.editor or critic)]
    ]
    name = settings.template_among(store.resources())
    return Search(
        store, tasks, held_out, name, critic_and_editor[0], critic_and_editor[1], settings
    ).run


def _ask(llm: LLM, role: str, max_tokens: int, question: str) -> tuple[str, bool]:
    # The endpoint behind the gateway has its own retries and deadline.
    with openai.OpenAI(
        base_url=llm.base_url, api_key=llm.api_key, max_retries=0, timeout=None
    ) as client:
        try:
            [choice] = client.chat.completions.create(
                model=llm.model,
                messages=[{"role": "user", "content": question}],
                max_tokens=max_tokens,
                temperature=1.0,
            ).choices
        except openai.APIStatusError as error:
            kind = TooLong if error.code == "context_length_exceeded" else InputError
            said = error.body.get("message") if isinstance(error.body, dict) else error.message
            raise (PassingFault if error.status_code >= 500 else kind)(
                f"APO's {role} failed. {said}"
            ) from None
    return choice.message.content or "", choice.finish_reason != "length"


def _in_a_thread(work: Callable[[], Json | None]) -> Future[Json | None]:
    """A daemon, so that Ctrl-C or a budget can end the stage whatever the algorithm is doing."""
    done: Future[Json | None] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name="etude-search", daemon=True).start()
    return done


class _Watch:
    """Tells an outage from a bad candidate: only the starting resources are known to work."""

    def __init__(self, store: Store, queue: str, searched: ReplayingStore, limit: float) -> None:
        self._store, self._queue, self._searched, self._limit = store, queue, searched, limit
        self._cursor = self._ended = 0
        self._unscored: list[Rollout] = []
        self._report_at = time.monotonic()

    def catch_up(self) -> None:
        while (page := self._store.ended(self._queue, self._cursor)).rollouts:
            self._cursor, self._ended = page.cursor, self._ended + len(page.rollouts)
            self._unscored += [
                r for r in page.rollouts if r.reward is None and r.status != "cancelled"
            ]
        if self._ended and time.monotonic() >= self._report_at:
            log.info("The search has had %d rollouts.", self._ended)
            self._report_at = time.monotonic() + 30
        with_start = set(self._searched.with_start) if self._unscored else set()
        failed = [rollout for rollout in self._unscored if rollout.rollout_id in with_start]
        if len(failed) > self._limit * len(with_start):
            self._fail(failed, len(with_start))

    def finish(self) -> None:
        if len(self._unscored) > self._limit * self._ended:
            if len(self._unscored) == self._ended:
                self._fail(self._unscored, self._ended)
            log.warning(
                "Warning: %d of the search's %d rollouts have no reward. The first: %s",
                *(len(self._unscored), self._ended, self._unscored[0].error),
            )

    def _fail(self, failed: list[Rollout], count: int) -> None:
        self._store.requeue([rollout.rollout_id for rollout in self._unscored], self._queue)
        raise too_many_errors(failed, count, self._limit)
