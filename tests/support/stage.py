"""A real store, gateway and runner around any model, without the pipeline."""

from contextlib import contextmanager

import openai

from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.loading import open_model
from etude.gateway.recording import Gateway
from etude.runner.agent.harness import AgentHarness, Hooks
from etude.runner.loop import RunnerLoop
from etude.runner.spec import RunnerSpec
from etude.schema.sampling import Decoding
from etude.store.client import open_store
from etude.store.types import DEFAULT_QUEUE, Rules
from etude.utils.http import address_of, listening, new_app, serving
from tests.support.records import make_rollout

HELLO = [{"role": "user", "content": "hello"}]


def embedded(folder, max_model_len=64, max_tokens=20, temperature=1.0, **settings):
    """A context manager of the model in `folder`, on the real sampler."""
    model = ModelSettings(path=str(folder), device="cpu", max_model_len=max_model_len, **settings)
    sampler, defaults = SamplerSettings.of(cache_mb=4), Decoding(temperature, 1.0, max_tokens)
    return open_model(model, sampler, defaults, folder, None)


@contextmanager
def recording_gateway(
    path, model, auxiliary=None, trained_agents=None, sampling="reseeded", **rules
):
    """Yields a store whose default queue is served by a gateway in front of `model`."""
    with open_store(path) as store, listening() as listener:
        app, gateway = (
            new_app(),
            Gateway(store, DEFAULT_QUEUE, model, auxiliary or {}, trained_agents, sampling),
        )
        gateway.add_routes(app)
        names = {"model": model.name, "auxiliary_models": tuple(auxiliary or ())}
        store.configure(Rules(gateway=address_of(listener), failure_reward=-1.0, **names, **rules))
        with serving(app, listener, gateway.close):
            yield store


def run_agent(
    store, agent, count=1, *, judge=None, hooks=(), concurrency=256, processes=0, **fields
):
    """The transcripts of `count` rollouts, on the tasks {"n": 0}, {"n": 1} and so on."""
    requested = [
        make_rollout(str(n), **{"seed": n, "task": {"n": n}} | fields) for n in range(count)
    ]
    ids = [rollout.rollout_id for rollout in requested]
    store.add_all(DEFAULT_QUEUE, requested, None)
    spec = RunnerSpec(AgentHarness(agent, judge), Hooks(hooks), concurrency, processes)
    with RunnerLoop(spec, store, DEFAULT_QUEUE) as runner_loop:
        while not all(rollout.status.is_final for rollout in store.wait(ids, timeout=0.2)):
            runner_loop.check()
    return store.transcripts(ids)


def client_for(llm):
    return openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key, max_retries=0)


def chat(llm, messages=HELLO, **options):
    with client_for(llm) as client:
        return client.chat.completions.create(model=llm.model, messages=messages, **options)
