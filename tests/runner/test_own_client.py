"""An agent that knows nothing of Etude: it takes a task's fields, and builds its own client."""

import asyncio
import contextlib
import http.client
import json
import os
import queue
import shlex
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import aiohttp
import dotenv
import httpx
import httpx2
import openai
import pytest
import requests
from fastapi import Request
from fastapi.responses import JSONResponse

import etude
from etude.collection import collector
from etude.config.placeholders import BASES, CREDENTIALS, placeholders
from etude.config.references import resolve_agent
from etude.config.secrets import reveal
from etude.runner.agent import attribution
from etude.runner.agent.command import CommandAgent
from etude.runner.fingerprint import fingerprint_object
from etude.schema.errors import InvalidCode, MissingValue, UnknownName
from etude.schema.records import Status
from etude.utils.http import address_of, listening, new_app, serving
from tests.support.stage import run_agent

REAL_KEY = "sk-real-0123456789"
MODULE = """
import os
from openai import OpenAI

client, KEY = OpenAI(), os.environ["OPENAI_API_KEY"]

def route(n):
    for each in (client, OpenAI(base_url=os.environ["OPENAI_BASE_URL"])):
        each.chat.completions.create(
            model="gpt", messages=[{"role": "user", "content": str(n)}], max_tokens=1
        )
    return n
"""


@pytest.fixture(autouse=True)
def provider(monkeypatch):
    """The real provider's stand-in. It lists the path and the key of each request that it gets."""
    seen = []

    async def answer(request: Request):
        keys = (value for name, value in request.headers.items() if "proxy-key" in name)
        seen.append((request.url.path, request.headers.get("authorization"), *keys))
        return JSONResponse({"data": [{"embedding": [1.0]}], "choices": []})

    (app := new_app()).add_route("/{path:path}", answer, ["POST"])
    with listening() as listener, serving(app, listener):
        for name in (name for names in (*BASES.values(), CREDENTIALS) for name in names):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{address_of(listener)}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", REAL_KEY)
        yield seen


def body(n):
    return {"model": "gpt", "messages": [{"role": "user", "content": str(n)}], "max_tokens": 1}


def ask(client, n):
    return client.chat.completions.create(**body(n))


def assert_each_has_its_own(found, calls=1):
    for number, transcript in enumerate(found):
        assert (transcript.rollout.error, transcript.rollout.reward) == (None, number)
        assert [call.messages[0]["content"] for call in transcript.calls] == [str(number)] * calls


def run_script(source):
    exec(source, names := {"__name__": "__main__"})  # noqa: S102
    return names


def offline(sent, **options):
    """A client of the default address, whose transport connects to nothing."""
    transport = httpx2.MockTransport(lambda r: sent.append(r) or httpx2.Response(200, json={}))
    return openai.OpenAI(http_client=httpx2.Client(transport=transport), max_retries=0, **options)


def test_hundreds_of_rollouts_share_one_client_and_each_gets_its_own_calls(staged, provider):
    client, together = openai.OpenAI(), threading.Barrier(256)

    def route(n):
        together.wait(60)
        return ask(client, n) and n

    assert_each_has_its_own(run_agent(staged, route, 256))
    assert not provider


def test_tasks_share_an_async_client_and_stream(staged, provider):
    client = openai.AsyncOpenAI()

    async def route(n, /):
        streamed = client.chat.completions.create(**body(n), stream=True)
        _, stream = await asyncio.gather(ask(client, n), streamed)
        return [chunk async for chunk in stream] and n

    assert_each_has_its_own(run_agent(staged, route, 16), calls=2)
    assert not provider


def test_a_raw_response_is_one_as_langchain_expects(staged):
    create = openai.OpenAI().chat.completions.with_raw_response.create
    assert_each_has_its_own(run_agent(staged, lambda n: create(**body(n)).parse() and n))


def test_calls_are_followed_into_threads_and_into_pools_made_earlier(staged, provider):
    client = openai.OpenAI()

    def route(n):
        (thread := threading.Thread(target=ask, args=(client, n))).start()
        executor.submit(ask, client, n).result()
        pool.starmap(ask, [(client, n)])
        thread.join()
        return n

    with ThreadPoolExecutor(2) as executor, ThreadPool(2) as pool:
        assert_each_has_its_own(run_agent(staged, route, 8), calls=3)
    assert not provider


def test_each_http_library_reaches_the_gateway_past_a_proxy(staged, provider, monkeypatch):
    url, key = os.environ["OPENAI_BASE_URL"] + "/chat/completions", {"api-key": REAL_KEY}
    proxy = url.partition("/v1")[0]

    async def through_aiohttp(n):
        async with aiohttp.ClientSession(headers=key) as session:
            await session.post(url, json=body(n), proxy=proxy, raise_for_status=True)

    def route(n):
        httpx.post(url, json=body(n), headers=key, proxy=proxy).raise_for_status()
        requests.post(url, json=body(n), headers=key, proxies={"http": proxy}).raise_for_status()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({"http": proxy}))
        opener.open(urllib.request.Request(url, json.dumps(body(n)).encode(), key)).close()
        asyncio.run(through_aiohttp(n))
        return n

    assert_each_has_its_own(run_agent(staged, route, 2), calls=4)
    assert not provider


def test_the_gateway_gets_no_header_that_could_hold_a_real_key(provider, monkeypatch):
    gateway, sent = os.environ["OPENAI_BASE_URL"], []
    monkeypatch.delenv("OPENAI_BASE_URL")
    client = offline(sent, default_headers={"X-Proxy-Key": REAL_KEY})

    async def attempt():
        async with attribution.calls_sent_to(etude.LLM(gateway, "m", "attempt-key")):
            ask(client, 0)

    etude.Runner(lambda text: 0)
    asyncio.run(attempt())
    assert (sent, provider) == ([], [("/v1/chat/completions", "Bearer attempt-key")])


def test_embeddings_judges_hooks_and_agents_that_take_llm_reach_the_provider(staged, provider):
    client = openai.OpenAI()

    class Hook:
        def before_rollout(self):
            ask(client, "hook")

    def route(n):
        client.embeddings.create(model="e", input="x")
        return ask(client, n)

    def score(response, n):
        with ThreadPoolExecutor() as executor:
            return executor.submit(ask, client, "judge").result() and n

    assert_each_has_its_own(run_agent(staged, route, judge=score, hooks=[Hook]))
    [_, aware] = run_agent(staged, lambda llm: ask(client, "own") and 1, 2)
    assert (aware.rollout.reward, aware.calls) == (1, [])
    paths = ["chat/completions", "embeddings", "chat/completions", "chat/completions"]
    assert provider == [(f"/v1/{path}", f"Bearer {REAL_KEY}") for path in paths]


@pytest.mark.parametrize("is_started_by_agent", [False, True])
def test_a_shared_workers_calls_fail_the_rollout_though_the_agent_hides_it(
    staged, provider, monkeypatch, is_started_by_agent
):
    monkeypatch.setattr(attribution, "_LINGER_SECONDS", 0.05)
    client, jobs = openai.OpenAI(max_retries=0), queue.Queue()

    def work():
        for n in iter(jobs.get, None):
            with contextlib.suppress(Exception):
                ask(client, n)
            jobs.task_done()

    def route(n):
        if not worker.ident:
            worker.start()
        jobs.put(n)
        jobs.join()
        return 1

    worker = threading.Thread(target=work, daemon=True)
    if not is_started_by_agent:
        worker.start()
    found = run_agent(staged, route, 2, concurrency=1)
    jobs.put(None)
    assert [t.rollout.status for t in found] == [Status.ERRORED] * 2
    assert all("ThreadPoolExecutor" in t.rollout.error for t in found)
    assert not provider


def test_a_worker_whose_own_rollout_has_ended_fails_those_that_wait_for_it(staged, provider):
    client = openai.OpenAI(max_retries=0)
    jobs = queue.Queue()

    def work():
        with contextlib.suppress(Exception):
            ask(client, jobs.get())

    def route(n):
        if n == 0:
            return worker.start() or 1
        jobs.put(n)
        return worker.join() or 1

    worker = threading.Thread(target=work, daemon=True)
    found = run_agent(staged, route, 2, concurrency=1)
    assert [t.rollout.status for t in found] == [Status.SUCCEEDED, Status.ERRORED]
    assert not provider


def test_a_rollout_with_no_call_is_scored_unless_it_used_another_process(staged):
    client = openai.OpenAI()

    def route(n):
        if n > 0:
            subprocess.run(["/bin/true"], check=True)
        if n > 1:
            ask(client, n)
        return 1

    assert [t.rollout.reward for t in run_agent(staged, route, 3)] == [1, None, 1]


def test_an_agent_that_only_calls_some_other_address_is_not_scored(staged):
    client = offline([], base_url="https://models.invalid/v1")
    [found] = run_agent(staged, lambda n: ask(client, n) and 1)
    assert found.rollout.reward is None
    assert "https://models.invalid" in found.rollout.error


@pytest.mark.parametrize("processes", [0, 1])
def test_a_module_builds_its_client_with_no_key_set(staged, tmp_path, monkeypatch, processes):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / f"keyless{processes}.py").write_text(MODULE)
    route = resolve_agent(f"keyless{processes}.py:route", tmp_path)
    assert_each_has_its_own(run_agent(staged, route, 2, processes=processes), calls=2)
    assert "OPENAI_API_KEY" not in os.environ
    with pytest.raises(MissingValue):
        reveal("${oc.env:OPENAI_API_KEY}")


def test_an_agent_that_takes_llm_sees_no_placeholder(staged, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setattr(sys, "path", [*sys.path])
    look = "os.getenv('OPENAI_API_KEY')"
    source = f"import os\nKEY = {look}\ndef solve(llm): return (KEY, {look}) == (None, None)"
    (tmp_path / "aware.py").write_text(source)
    assert run_agent(staged, resolve_agent("aware.py:solve", tmp_path))[0].rollout.reward == 1


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ("OPENAI_API_KEY", {"OPENAI_API_KEY"}),
        ("ANTHROPIC_AUTH_TOKEN", {"ANTHROPIC_AUTH_TOKEN"}),
        ("OPENAI_API_BASE", {"OPENAI_API_KEY", "ANTHROPIC_API_KEY"}),
        ("AZURE_OPENAI_ENDPOINT", {"OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AZURE_OPENAI_API_KEY"}),
    ],
)
def test_placeholders_do_not_change_which_provider_an_agent_chooses(monkeypatch, given, seen):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv(given, "anything")
    with placeholders("loading"):
        assert set(filter(os.getenv, CREDENTIALS)) == seen


def test_an_agent_loads_the_real_key_from_its_own_file(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    (tmp_path / ".env.local").write_text(f"OPENAI_API_KEY={REAL_KEY}")
    with placeholders("loading"):
        dotenv.load_dotenv(tmp_path / ".env.local")
        assert openai.OpenAI().api_key == REAL_KEY


def test_a_stage_whose_calls_all_went_elsewhere_stops(tiny_model, tmp_path, monkeypatch, caplog):
    def route(text):
        address = httpx.URL(os.environ["OPENAI_BASE_URL"])
        with contextlib.closing(http.client.HTTPConnection(address.host, address.port)) as server:
            server.request("POST", "/v1/chat/completions", json.dumps(body(text)))
            return server.getresponse().status

    def try_out(agent):
        config = {"sampler": {"cache_mb": 4}}
        etude.dev(agent, [{"text": "a"}], model=tiny_model(), n=1, group_size=2, config=config)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(collector.log, "handlers", [caplog.handler])
    with pytest.raises(InvalidCode, match="2 scored"):
        try_out(route)
    try_out(lambda text: ask(openai.OpenAI(), text) and 1)
    assert "2 scored" not in caplog.text
    try_out(lambda task: route(task["text"]))
    assert "2 scored" in caplog.text


def test_a_placeholder_is_sent_to_no_outside_host(staged, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    with placeholders("loading"):
        client = offline(sent := [])
    [found] = run_agent(staged, lambda n: client.embeddings.create(model="e", input="x"))
    assert (sent, found.rollout.status) == ([], Status.ERRORED)
    assert "OPENAI_API_KEY is not set" in found.rollout.error


def test_a_scripts_client_goes_to_a_worker_and_its_use_changes_no_hash(staged, provider):
    script = run_script(MODULE)
    before = fingerprint_object(script["route"])
    assert_each_has_its_own(run_agent(staged, script["route"], processes=1), calls=2)
    assert_each_has_its_own(run_agent(staged, script["route"], 2), calls=2)
    assert fingerprint_object(script["route"]) == before
    assert not provider


def test_a_schemas_labels_are_part_of_a_scripts_hash():
    def hash_with(labels):
        imports = "from typing import Literal\nfrom pydantic import BaseModel"
        source = f"{imports}\nclass Route(BaseModel): to: Literal[{labels}]\nroute = lambda: Route"
        return fingerprint_object(run_script(source)["route"]).digest

    assert hash_with("'a', 'b'") == hash_with("'a', 'b'") != hash_with("'a', 'c'")


def test_no_field_reaches_a_default_or_kwargs_and_the_judge_gets_the_result_as_it_is():
    def route(text, /, answer=None, **others):
        return {"response": text, "reward": answer, "others": others}

    def score(response, answer):
        return response == {"response": "hi", "reward": None, "others": {}} and answer

    runner = etude.Runner(etude.rollout(route), judge=score)
    assert runner.step({"text": "hi", "answer": 3, "note": 1}).rollout.reward == 3
    with pytest.raises(UnknownName, match=r"'text'.*'texts'"):
        runner.step({"texts": "hi", "answer": 3})
    with pytest.raises(UnknownName, match=r"'respons'.*'response'"):
        etude.Runner(route, judge=lambda respons: 0).step({"text": "hi"})


def test_a_parameter_that_a_task_lacks_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UnknownName, match=r"'text'.*'texts'"):
        etude.dev(lambda text: 1, [{"text": "a"}, {"texts": "b"}], model=tmp_path / "no model")


def test_a_command_gets_anthropics_variables_and_no_real_token(staged, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", REAL_KEY)
    found = "$ANTHROPIC_BASE_URL/v1 $ANTHROPIC_API_KEY$ANTHROPIC_AUTH_TOKEN"
    line = f'test "{found}" = "$OPENAI_BASE_URL $OPENAI_API_KEY" && echo 1'
    assert run_agent(staged, CommandAgent(line, tmp_path))[0].rollout.reward == 1


def test_a_command_on_azure_reaches_the_gateway(staged, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", os.environ["OPENAI_BASE_URL"])
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", REAL_KEY)
    (tmp_path / "agent.py").write_text(
        "import openai\nclient = openai.AzureOpenAI(api_version='2024-10-21')\n"
        f"assert client.api_key != {REAL_KEY!r}\n"
        f"client.chat.completions.create(**{body(0)})\n"
        "client.responses.create(model='gpt', input='0', max_output_tokens=1)\nprint(0)"
    )
    command = CommandAgent(f"{shlex.quote(sys.executable)} agent.py", tmp_path)
    assert_each_has_its_own(run_agent(staged, command), calls=2)
    assert not provider


def test_an_external_runners_worker_loads_a_module_with_no_key_set(staged, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    (tmp_path / "router.py").write_text(MODULE)
    ids = staged.enqueue([{"n": 0}, {"n": 1}])
    line = "runner --store store.db --agent router.py:route --processes 1 --idle-seconds 0"
    subprocess.run(
        [Path(sys.executable).with_name("etude"), *line.split()], cwd=tmp_path, check=True
    )
    assert_each_has_its_own(staged.transcripts(ids), calls=2)
