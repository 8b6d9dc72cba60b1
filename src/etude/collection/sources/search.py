"""A search as the source of rollouts."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial

from fastapi import FastAPI

from etude.algorithms.search import POLICY, Search, SearchContext
from etude.collection.budget import Budget
from etude.collection.collector import take_back, write_rollouts
from etude.collection.search.journal import JournaledModel, read_journal
from etude.collection.search.replay import ReplayingStore
from etude.collection.search.watch import OutageDetector
from etude.collection.services import stage_store, start_services
from etude.collection.sources.base import RolloutSource, Round
from etude.config.compose import VersionLine
from etude.config.plans import CollectPlan
from etude.config.secrets import concealed
from etude.config.settings import CollectSettings, DecodingSettings, Settings
from etude.data.splits import draw
from etude.engines.registry import sampler_of
from etude.gateway.recording import Gateway
from etude.gateway.routes import add_serving_routes
from etude.schema.files import write_json, write_jsonl
from etude.schema.layout import QUESTIONS_FILE, SEARCH_FILE, SHOWN_FILE
from etude.schema.records import Json, Task
from etude.schema.resources import LLM, write_resources
from etude.store.interface import POLL_SECONDS
from etude.utils.http import bypass_proxies

log = logging.getLogger(__name__)


class SearchSource(RolloutSource):
    """The rollouts that a search asks for, with the stage's model, store and runners.

    After an interruption the search runs from its start, and gets what it had asked for at once.
    """

    algorithm: Search

    def collect(self, round: Round) -> None:
        plan, pattern, policy, out = round.plan, round.pattern(), self.policy(round), round.out
        tasks = draw(round.pool, pattern.seed, 0, len(round.pool))
        journal, key = round.store_path.with_suffix(".journal"), secrets.token_hex(20)
        budget, served = Budget(round.project), list[JournaledModel]()

        def add_routes(app: FastAPI, gateway: Gateway) -> None:
            for role, model in {POLICY: gateway.policy, **gateway.auxiliary}.items():
                served.append(JournaledModel(model, role, journal, pattern.seed))
                add_serving_routes(app, served[-1], key, f"/search/{role}")

        with stage_store(plan.runners, round.store_path) as (store, queue):
            take_back(store, queue)
            searched = ReplayingStore(
                store, queue, policy.resources, pattern, tasks, takes_models=False
            )
            outages = OutageDetector(store, queue, searched, plan.task.max_error_rate)
            with start_services(plan, policy, store, queue, budget, add_routes) as services:
                bypass_proxies(services.host)
                address = f"{services.address}/search"
                models = {m.role: LLM(f"{address}/{m.role}/v1", m.name, key) for m in served}
                context = self._context(plan, searched, tasks, models)
                done = _in_a_thread(partial(self.algorithm.search, context))
                try:
                    while not done.done():
                        services.check()
                        outages.catch_up()
                        budget.check()
                        time.sleep(POLL_SECONDS)
                    outages.catch_up()
                    record = done.result()
                    searched.cancel(
                        [r.rollout_id for r in store.query(queue=queue) if not r.status.is_final]
                    )
                    outages.finish()
                finally:
                    searched.stopped.set()
                    for model in served:
                        model.stop()
            write_resources(out, found := searched.resources())
            write_rollouts(store, queue, list(store.query(queue=queue)), out)
        write_jsonl(out / QUESTIONS_FILE, read_journal(journal))
        if record:
            write_json(out / SEARCH_FILE, concealed(record, words=False))
        if read := self.algorithm.tasks_read(tasks):
            write_json(out / SHOWN_FILE, {"tasks": [task.task_id for task in read]})
        for name in found.keys() - policy.resources.keys():
            log.warning("Warning: the search added '%s', which the agent did not have.", name)
        if found == policy.resources:
            log.warning("Warning: the search ended with the resources that it began with.")

    def _context(
        self, plan: CollectPlan, store: ReplayingStore, pool: list[Task], models: dict[str, LLM]
    ) -> SearchContext:
        fields, held_out = [task.fields for task in pool], self.algorithm.settings.held_out_tasks
        is_hosted = not sampler_of(plan.sampler).loads_weights
        has_own = is_hosted and "temperature" in plan.decoding.left_open
        return SearchContext(store, fields[held_out:], fields[:held_out], models, has_own)

    def decoding(self, run: Settings) -> DecodingSettings:
        return run.evaluate if self.algorithm.decodes_as_evaluated else run.collect

    def plan(self, plan: CollectPlan, line: VersionLine) -> CollectPlan:
        # Of `collect`, a search uses only the decoding.
        return plan.model_copy(update={"collect": CollectSettings()})


def _in_a_thread(work: Callable[[], Json | None]) -> Future[Json | None]:
    """A daemon, so that Ctrl-C or a budget can end the stage whatever the algorithm is doing."""
    done: Future[Json | None] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    # The context holds the objects that were passed to `tune`.
    in_context = partial(copy_context().run, run)
    threading.Thread(target=in_context, name="etude-search", daemon=True).start()
    return done
