import asyncio
import gc
import logging
import queue
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler
from urllib.parse import urlsplit

import httpx2
import pytest

from etude import open_store
from etude.schema.errors import Inaccessible, InputError, InvalidValue, WrongServer
from etude.store import client
from etude.store.interface import OPERATIONS
from etude.store.types import StoreUnavailable
from etude.utils import http
from tests.store.support import TOKEN, WON, begin, record_call, served, transcript

KEY = {"authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def web(remote):
    with httpx2.Client(base_url=remote.url, trust_env=False) as web:
        yield web


@pytest.fixture
def waits(monkeypatch, caplog):
    """Gets an item whenever a client finds its server down."""
    monkeypatch.setattr(client, "_RETRY_SECONDS", 0.01)
    caplog.set_level(logging.INFO, client.log.name)
    monkeypatch.setattr(client.log, "handlers", [QueueHandler(records := queue.Queue())])
    return records


def test_health_needs_no_token(web):
    assert web.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize("given", [None, "Bearer wrong", f"Basic {TOKEN}", b"Bearer \xe9"])
def test_every_operation_needs_the_token(web, given):
    headers = {"authorization": given} if given else {}
    replies = [web.post(f"/store/{name}", headers=headers) for name in OPERATIONS]
    assert {(r.status_code, r.json()["error"]["code"]) for r in replies} == {
        (401, "invalid_api_key")
    }


def test_a_client_takes_its_token_from_the_environment(remote, monkeypatch):
    monkeypatch.setenv("ETUDE_TOKEN", f"{TOKEN}\n")
    with open_store(remote.url, patience=0) as store:
        assert store.resources() == {}
    with (
        open_store(remote.url, token="wrong") as store,
        pytest.raises(Inaccessible, match="ETUDE_TOKEN"),
    ):
        store.resources()


@pytest.mark.parametrize("token", ["hush\nhush", "hushé"])
def test_a_token_that_http_cannot_carry_is_refused_without_being_shown(remote, token):
    for use in (
        lambda: open_store(remote.url, token=token),
        lambda: http.require_token("::1", token),
    ):
        with pytest.raises(InvalidValue, match=r"ETUDE_TOKEN.*ASCII") as refusal:
            use()
        assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("host", "token", "is_refused"),
    [
        *[(host, None, False) for host in ("127.0.0.1", "127.0.0.2", "::1", "localhost")],
        *[(host, None, True) for host in ("0.0.0.0", "::", "", "192.0.2.1", "localhost.example")],
        ("0.0.0.0", " ", True),
        ("0.0.0.0", TOKEN, False),
    ],
)
def test_only_loopback_may_go_without_a_token(host, token, is_refused):
    try:
        http.require_token(host, token)
        message = ""
    except InputError as error:
        message = str(error)
    assert ("ETUDE_TOKEN" in message) == is_refused


def test_a_taken_port_is_named():
    with http.listening() as listener:
        host, port = listener.getsockname()
        with (
            pytest.raises(Inaccessible, match=f"port {port}: .*taken"),
            http.listening(port=port),
        ):
            pass
    assert host == "127.0.0.1"


def test_a_web_page_is_refused(web):
    headers = KEY | {"origin": "http://page.example"}
    assert web.post("/store/resources", headers=headers).status_code == 403


def test_a_rollout_can_be_run_in_plain_json(web, local):
    def post(name, **arguments):
        return web.post(f"/store/{name}", json=arguments, headers=KEY)

    ids = local.enqueue([{"n": 1}])
    [attempt] = post("lease", keys=["mine"], queue=None).json()
    assert attempt["rollout"]["task"] == {"n": 1}
    statuses = [
        post("finish", lease=attempt["lease"], outcome={"status": "succeeded", "reward": reward})
        for reward in (1, 2)
    ]
    assert [reply.status_code for reply in statuses] == [200, 409]
    assert local.get(ids)[0].reward == 1


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/store/get", b"{", 400, "not valid JSON"),
        ("/store/get", b"\xff", 400, "not valid JSON"),
        pytest.param("/store/get", b"[" * 10**5, 400, "not valid JSON", id="deep"),
        ("/store/get", b"[]", 400, "arguments: "),
        ("/store/get", b"", 400, "rollout_ids: Field required"),
        ("/store/get", b'{"rollout_ids": [], "qeue": "a"}', 400, "qeue: Extra"),
        ("/store/page", b'{"queue": "a", "after": 0, "status": "done"}', 400, "status: "),
        ("/store/configure", b'{"rules": {"max_attempts": 0}}', 400, "max_attempts must be"),
        ("/store/publish", b'{"resources": {"a": {"template": "{"}}}', 400, "no f-string"),
        ("/store/cancell", b"", 404, "Did you mean 'cancel'"),
        ("/store/close", b"", 404, "No such operation"),
        ("/elsewhere", b"", 404, "does not serve POST /elsewhere"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(web, path, body, status, message):
    reply = web.post(path, content=body, headers=KEY)
    assert reply.status_code == status
    assert message in reply.json()["error"]["message"]


def test_an_oversized_request_gets_413_whether_or_not_it_states_its_length(web):
    body = b" " * (http.MAX_BODY_BYTES + 1)
    for content in (body, iter([body])):
        assert web.post("/store/resources", content=content, headers=KEY).status_code == 413
    assert web.post("/store/resources", headers=KEY).status_code == 200


def test_tasks_that_are_only_oversized_together_are_sent_in_parts(remote, monkeypatch):
    for module in (http, client):
        monkeypatch.setattr(module, "MAX_BODY_BYTES", 3000)
    ids = remote.enqueue([{"text": "a" * 1000}], group_size=7)
    with pytest.raises(Inaccessible, match="limit"):
        remote.enqueue([{"text": "a" * 3000}])
    assert [rollout.rollout_id for rollout in remote.query()] == ids


def test_a_server_that_is_no_store_is_told_apart():
    app = http.new_app()
    app.add_api_route("/store/resources", lambda: "hello", methods=["POST"])
    with (
        http.listening() as listener,
        http.serving(app, listener),
        open_store(http.address_of(listener)) as store,
        pytest.raises(WrongServer),
    ):
        store.resources()


def test_a_client_outlasts_a_restart_of_its_server(tmp_path, waits):
    with open_store(tmp_path / "store.db") as first, served(first) as url:
        store = open_store(url, token=TOKEN)
        call = record_call(store, lease := begin(store))
    with open_store(url, patience=0) as hasty, pytest.raises(StoreUnavailable, match=url):
        hasty.resources()
    waits.get(timeout=60)
    with store, ThreadPoolExecutor() as pool:
        finishing = pool.submit(store.finish, lease, WON)
        waits.get(timeout=60)
        with open_store(tmp_path / "store.db") as second, served(second, port=urlsplit(url).port):
            assert (finishing.result().reward, finishing.result().attempts) == (1, 1)
            assert transcript(store, lease).calls == [call]


def test_an_event_loop_waits_for_its_server_beyond_the_clients_patience(local, waits):
    ids = local.enqueue([{}])
    with served(local) as url:
        pass

    async def ask_early(store):
        asking = asyncio.create_task(client.call_store(store.get, ids))
        await asyncio.to_thread(waits.get, timeout=60)
        with served(local, port=urlsplit(url).port):
            return await asking

    with open_store(url, token=TOKEN, patience=0) as store:
        assert asyncio.run(ask_early(store)) == local.get(ids)


def test_nothing_is_lost_or_doubled_when_every_first_answer_is_lost(remote, local, monkeypatch):
    post, sent = remote._http.post, []

    def lossy(name, content):
        reply = post(name, content=content)
        sent.append(name)
        if len(sent) % 2:
            raise httpx2.ReadError("lost")
        return reply

    monkeypatch.setattr(remote._http, "post", lossy)
    monkeypatch.setattr(client, "_RETRY_SECONDS", 0)
    remote.enqueue([{}] * 2)
    call = record_call(remote, lease := remote.dequeue().lease)
    assert remote.finish(lease, WON).reward == 1
    assert [(r.status, r.attempts) for r in local.query()] == [("succeeded", 1), ("queued", 0)]
    assert transcript(local, lease).calls == [call]


@pytest.mark.parametrize(("before", "during"), [(700, 20_000), (0, 0), (10**6, 10**6)])
def test_garbage_is_collected_less_often_only_while_serving(local, request, before, during):
    original = gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*original))
    gc.set_threshold(before)
    with served(local):
        assert gc.get_threshold()[0] == during
    assert gc.get_threshold()[0] == before
