"""Any order of operations leaves the store as a plain model of its rules would be."""

from dataclasses import dataclass
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from etude.store.client import open_store
from etude.store.types import Outcome, Rules, StaleAttempt

MAX_ATTEMPTS, SILENCE, TIMEOUT = 2, 10, 12
ACTIONS = ["add", "take", "take", "win", "fail", "crash", "release", "beat", "cancel", "requeue"]
STEPS = st.lists(st.tuples(st.sampled_from([*ACTIONS, "wait"]), st.integers(0, 5)), min_size=20)
OUTCOMES = {
    "win": (Outcome("succeeded", 1.0), 1.0),
    "fail": (Outcome("failed", error="wrong"), -1.0),
    "crash": (Outcome("errored", error="down"), None),
}
NUMBERS = count()


@dataclass
class Expected:
    status: str = "queued"
    attempts: int = 0
    reward: float | None = None
    failures: int = 0
    began: float = 0
    heard: float = 0
    reported: str | None = None

    def end(self, status, reward=None):
        is_retried = status in ("errored", "unresponsive", "timed_out")
        self.failures += is_retried
        self.status = "queued" if is_retried and self.failures < MAX_ATTEMPTS else status
        self.reward = reward


def is_accepted(operation, *arguments):
    try:
        operation(*arguments)
    except StaleAttempt:
        return False
    return True


class Game:
    def __init__(self, store, clock):
        self.store, self.clock, self.expected, self.leases = store, clock, {}, []

    def add(self):
        [name] = self.store.enqueue([{}])
        self.expected[name] = Expected()

    def take(self):
        oldest = next((name for name, e in self.expected.items() if e.status == "queued"), None)
        attempt = self.store.dequeue()
        assert (attempt and attempt.lease.rollout_id) == oldest
        if attempt:
            self.leases.insert(0, attempt.lease)
            state = self.expected[oldest]
            state.status, state.attempts, state.reported = "running", state.attempts + 1, None
            state.began = state.heard = self.clock.now

    def wait(self):
        self.clock.now += 7
        for state in self.expected.values():
            deadline = state.began + TIMEOUT + SILENCE
            if state.status == "running" and min(deadline, state.heard + SILENCE) < self.clock.now:
                state.end("timed_out" if deadline <= state.heard + SILENCE else "unresponsive")

    def as_runner(self, action, lease):
        state = self.expected[lease.rollout_id]
        is_latest = state.attempts == lease.attempt
        is_live = is_latest and state.status == "running"
        if action == "beat":
            assert self.store.heartbeat([lease]) == [is_live]
            state.heard = self.clock.now if is_live else state.heard
        elif action == "release":
            assert is_accepted(self.store.release, lease) == is_live
            state.status = "queued" if is_live else state.status
        else:
            outcome, reward = OUTCOMES[action]
            is_repeat = is_latest and state.reported == action
            assert is_accepted(self.store.finish, lease, outcome) == (is_live or is_repeat)
            if is_live:
                state.end(outcome.status, reward)
                state.reported = action

    def as_owner(self, action, name):
        state = self.expected[name]
        is_open = state.status in ("queued", "running")
        if action == "cancel":
            self.store.cancel([name])
            if is_open:
                state.status, state.reported = "cancelled", None
        elif state.reward is None:
            self.store.requeue([name])
            if not is_open:
                state.status, state.failures = "queued", 0


@given(STEPS)
def test_the_store_follows_its_rules_in_any_order(tmp_path, clock, steps):
    with open_store(tmp_path / f"{next(NUMBERS)}.db") as store:
        store.configure(Rules(TIMEOUT, SILENCE, MAX_ATTEMPTS, failure_reward=-1.0))
        game = Game(store, clock)
        for action, pick in [("add", 0), ("take", 0), *steps]:
            if action in ("add", "take", "wait"):
                getattr(game, action)()
            elif action in ("cancel", "requeue"):
                game.as_owner(action, [*game.expected][pick % len(game.expected)])
            else:
                game.as_runner(action, game.leases[pick % len(game.leases)])
            found = [(r.status, r.attempts, r.reward) for r in store.get([*game.expected])]
            assert found == [(e.status, e.attempts, e.reward) for e in game.expected.values()]
            ended = [n for n, e in game.expected.items() if e.status not in ("queued", "running")]
            assert sorted(r.rollout_id for r in store.ended("default", 0).rollouts) == sorted(ended)
