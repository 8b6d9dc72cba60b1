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
from etude.collection.budget import Budget
from etude.collection.collector import take_back
from etude.collection.hosting import stage_store
from etude.collection.record import write_rollouts
from etude.collection.search.api import call_algorithm
from etude.collection.search.journal import JournaledModel, read_journal
from etude.collection.search.replay import ReplayingStore
from etude.collection.search.watch import OutageDetector
from etude.collection.services import Policy, start_services
from etude.config.plans import CollectPlan
from etude.config.references import resolve_function
from etude.config.secrets import concealed
from etude.gateway.recording import Gateway
from etude.gateway.routes import add_serving_routes
from etude.schema.errors import InvalidValue, Outage
from etude.schema.files import write_json, write_jsonl
from etude.schema.layout import QUESTIONS_FILE, SEARCH_FILE
from etude.schema.records import Json, Rollout, Task
from etude.schema.resources import LLM, write_resources
from etude.store.interface import POLL_SECONDS
from etude.utils.http import bypass_proxies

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
) -> None:
    """After an interruption it runs from its start, and gets what it had asked for at once."""
    journal, key = store_path.with_suffix(".journal"), secrets.token_hex(20)
    served: list[JournaledModel] = []

    def add_routes(app: FastAPI, gateway: Gateway) -> None:
        for role, model in {_POLICY: gateway.policy, **gateway.auxiliary}.items():
            served.append(JournaledModel(model, role, journal, pattern.seed))
            add_serving_routes(app, served[-1], key, f"/search/{role}")

    with stage_store(plan.runners, store_path) as (store, queue):
        take_back(store, queue)
        searched = ReplayingStore(
            store, queue, policy.resources, pattern, tasks, takes_models=False
        )
        watch = OutageDetector(store, queue, searched, plan.task.max_error_rate)
        with start_services(plan, policy, store, queue, budget, add_routes) as services:
            bypass_proxies(services.host)
            models = {
                m.role: LLM(f"{services.address}/search/{m.role}/v1", m.name, key) for m in served
            }
            done = _in_a_thread(_algorithm(plan, searched, tasks, models, policy.root))
            try:
                while not done.done():
                    services.check()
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
                for model in served:
                    model.stop()
        write_resources(out, found := searched.resources())
        write_jsonl(out / QUESTIONS_FILE, read_journal(journal))
        if record:
            write_json(out / SEARCH_FILE, concealed(record, words=False))
        for name in found.keys() - policy.resources.keys():
            log.warning("Warning: the search added '%s', which the agent did not have.", name)
        if found == policy.resources:
            log.warning("Warning: the search ended with the resources that it began with.")
        write_rollouts(store, queue, list(store.query(queue=queue)), out)


def _algorithm(
    plan: CollectPlan,
    store: ReplayingStore,
    pool: list[Task],
    models: dict[str, LLM],
    root: Path,
) -> Callable[[], Json | None]:
    settings, fields = plan.algorithm, [task.fields for task in pool]
    held_out, tasks = fields[: settings.held_out_tasks], fields[settings.held_out_tasks :]
    if settings.function:
        function = resolve_function(settings.function, root)
        return partial(call_algorithm, function, store, tasks, held_out, models, settings.options)
    # The policy has the evaluation's temperature, at which its rewrites would all be alike.
    has_own = plan.sampler.name == "openai" and "temperature" in plan.decoding.left_open

    def asking(name: str, role: str) -> Callable[[str], tuple[str, bool]]:
        temperature = 1.0 if name == _POLICY and not has_own else None
        return partial(_ask, models[name], role, settings.reply_tokens, temperature)

    adviser = settings.critic or _POLICY
    critic, editor = asking(adviser, "critic"), asking(settings.editor or adviser, "editor")
    name = settings.template_among(store.resources())
    return Search(store, tasks, held_out, name, critic, editor, settings).run


def _ask(
    llm: LLM, role: str, max_tokens: int, temperature: float | None, question: str
) -> tuple[str, bool]:
    # The endpoint behind the gateway has its own retries and deadline.
    with openai.OpenAI(
        base_url=llm.base_url,
        api_key=llm.api_key,
        # Or one in OPENAI_CUSTOM_HEADERS would replace it.
        default_headers={"Authorization": f"Bearer {llm.api_key}"},
        max_retries=0,
        timeout=None,
    ) as client:
        try:
            [choice] = client.chat.completions.create(
                model=llm.model,
                messages=[{"role": "user", "content": question}],
                max_tokens=max_tokens,
                temperature=temperature,
            ).choices
        except openai.APIStatusError as error:
            kind = TooLong if error.code == "context_length_exceeded" else InvalidValue
            said = error.body.get("message") if isinstance(error.body, dict) else error.message
            raise (Outage if error.status_code >= 500 else kind)(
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
