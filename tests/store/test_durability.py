import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import etude
from etude.store.types import StaleAttempt
from tests.store.support import WON, begin, record_call, span, transcript

WORKER = """
import sys
import etude
from tests.store.support import TOKEN, WON, record_call

store = etude.open_store(sys.argv[1], token=TOKEN)
print(flush=True)
sys.stdin.read()
while attempt := store.dequeue():
    record_call(store, attempt.lease)
    print(store.finish(attempt.lease, WON).rollout_id, flush=True)
"""


def start_workers(stack, locations):
    """Each prints the rollouts that it finishes. They begin together."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = []
    for location in locations:
        command = [sys.executable, "-c", WORKER, str(location)]
        worker = subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes)
        stack.enter_context(worker)
        stack.callback(worker.kill)
        workers.append(worker)
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    return workers


def drain(store):
    finished = []
    while attempt := store.dequeue():
        record_call(store, attempt.lease)
        finished.append(store.finish(attempt.lease, WON).rollout_id)
    return finished


def test_many_threads_finish_each_rollout_once(store):
    ids = store.enqueue([{}] * 80)
    with ThreadPoolExecutor(8) as pool:
        shares = list(pool.map(drain, [store] * 8))
    assert sorted(each for share in shares for each in share) == sorted(ids)
    assert {(t.rollout.attempts, len(t.calls)) for t in store.transcripts(ids)} == {(1, 1)}


def test_processes_at_the_file_and_at_its_server_finish_each_rollout_once(tmp_path, remote):
    ids = remote.enqueue([{}] * 300)
    with ExitStack() as stack:
        workers = start_workers(stack, [tmp_path / "store.db"] * 2 + [remote.url])
        finished = [each for worker in workers for each in worker.stdout.read().split()]
        assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert sorted(finished) == sorted(ids)
    assert {(t.rollout.attempts, len(t.calls)) for t in remote.transcripts(ids)} == {(1, 1)}


def test_of_rival_results_exactly_one_is_accepted(store):
    lease = begin(store)

    def report(reward):
        try:
            return [store.finish(lease, etude.Outcome("succeeded", reward))]
        except StaleAttempt:
            return []

    with ThreadPoolExecutor(8) as pool:
        accepted = [each for result in pool.map(report, range(8)) for each in result]
    assert accepted == list(store.query())


def test_many_may_create_the_same_file_at_once(tmp_path):
    barrier = threading.Barrier(8, timeout=60)

    def create(path):
        barrier.wait()
        with etude.open_store(path) as store:
            return store.enqueue([{}])[0]

    for path in (tmp_path / "new" / f"{n}.db" for n in range(3)):
        with ThreadPoolExecutor(8) as pool:
            ids = set(pool.map(create, [path] * 8))
        with etude.open_store(path) as store:
            assert {rollout.rollout_id for rollout in store.query()} == ids


def test_everything_is_there_after_reopening(tmp_path):
    rules, resources = etude.Rules(max_attempts=9), {"prompt": etude.PromptTemplate("{n}")}
    with etude.open_store(tmp_path / "store.db") as store:
        store.configure(rules)
        store.publish(resources)
        store.finish(begin(store), WON)
        record_call(store, lease := begin(store))
        store.add_spans(lease, [span("search")])
        store.enqueue([{}])
        before = store.transcripts(ids := [rollout.rollout_id for rollout in store.query()])
    with etude.open_store(tmp_path / "store.db") as store:
        assert store.transcripts(ids) == before
        assert store.finish(lease, WON).reward == 1
        attempt = store.dequeue()
        assert (attempt.rules, attempt.resources) == (rules, resources)


def test_a_killed_writer_loses_nothing_that_it_was_told_is_kept(tmp_path):
    with etude.open_store(path := tmp_path / "store.db") as store:
        ids = store.enqueue([{}] * 1000)
    with ExitStack() as stack:
        [worker] = start_workers(stack, [path])
        told = [worker.stdout.readline().strip() for _ in range(30)]
        worker.kill()
        told += worker.stdout.read().split()
    with etude.open_store(path) as store:
        kept = [rollout.rollout_id for rollout in store.query(status="succeeded")]
        assert told in (kept, kept[:-1])
        store.release_running("default")
        assert kept + drain(store) == ids
        assert {(len(t.calls), len(t.spans)) for t in store.transcripts(ids)} == {(1, 1)}


def test_the_files_are_private_and_hold_no_attempts_key(local, tmp_path):
    local.finish(lease := begin(local), WON)
    assert transcript(local, lease).rollout.reward == 1
    for path in tmp_path.iterdir():
        assert path.stat().st_mode & 0o777 == 0o600
        assert lease.key.encode() not in path.read_bytes()
