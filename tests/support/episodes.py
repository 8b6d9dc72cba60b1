"""Traffic that a test writes straight into a log, and freezes in process."""

from itertools import count, islice

from etude.config.plans import FreezePlan, TasksPlan
from etude.config.settings import REPLAY_AGENT, TrafficSettings
from etude.production.freezing import freeze, present_cut
from etude.schema.traffic import BASE, Feedback, ServedCall, split_of, user_hash
from etude.traffic.log import TrafficLog
from tests.support.records import make_call

DAY = 24 * 3600
START = 20_000 * DAY  # 2024-10-04


def users_in(split, number):
    names = (f"user-{n}" for n in count())
    return list(islice((name for name in names if split_of(user_hash(name)) == split), number))


def said(text):
    return {"role": "assistant", "content": text}


def served(receipt, at=START, choice=0, question=None, reply="a", **others):
    messages = [{"role": "user", "content": question or f"question {receipt}"}]
    texts = {"messages": messages, "response": said(reply), "started_at": at, "ended_at": at}
    return ServedCall(receipt, make_call("", choice, [1, 2], [3], **texts), BASE, **others)


def add(project, calls=(), feedback=()):
    with TrafficLog(TrafficLog.folder_of(project)) as log:
        log.add_calls(calls)
        log.add_feedback(feedback)


def add_rated(project, users, each=1, at=START, score=1.0, **others):
    """So many rated replies for each user, a second apart. Their receipts are `user/time`."""
    times = range(int(at), int(at) + each)
    calls = [served(f"{user}/{t}", t, user=user, **others) for user in users for t in times]
    add(project, calls, [Feedback(at, call.receipt, score=score) for call in calls])


def add_enough(project, at=START):
    add_rated(project, [*users_in("train", 2), *users_in("val", 1), *users_in("test", 2)], at=at)


def freeze_now(project, max_episodes=100, cut=None, **others):
    cut = cut or present_cut(project, TrafficSettings(wait_hours=0))[0]
    plan = {"hashes": {}, "task": {"agent": REPLAY_AGENT}, "data": {}, "val_tasks": 50}
    traffic = FreezePlan(cut=cut, max_episodes=max_episodes)
    freeze(project, TasksPlan(**{**plan, "test_tasks": 50, "traffic": traffic, **others}))
