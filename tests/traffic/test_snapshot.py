import json
import time
from dataclasses import asdict, replace

import pytest

from etude.config.settings import TrafficSettings
from etude.production.freezing import present_cut
from etude.schema.design import HoldoutDesign
from etude.schema.errors import NotEnoughData, UnknownName
from etude.schema.layout import Project
from etude.schema.limits import MAX_TASK_CHARACTERS
from etude.schema.tables import TASKS
from etude.schema.traffic import Episode, Feedback, user_hash
from etude.store.checks import check_task
from etude.traffic import tasks as drawing
from etude.traffic.cut import quotas
from etude.traffic.episodes import read_episodes
from etude.traffic.log import TrafficLog
from etude.traffic.snapshot import days_of, read_index
from tests.support.episodes import (
    DAY,
    START,
    add,
    add_enough,
    add_rated,
    freeze_now,
    said,
    served,
    users_in,
)


@pytest.fixture
def files(tmp_path):
    return Project(tmp_path)


def survey(files, **settings):
    return present_cut(files, TrafficSettings(**settings))[1]


def rows(files, **settings):
    """The cut's episodes, by their receipts."""
    cut = present_cut(files, TrafficSettings(**settings))[0]
    with TrafficLog(TrafficLog.folder_of(files)) as log:
        found = list(read_episodes(log, cut, {}))
    return {" ".join(c["receipt"] for c in json.loads(r.episode)["calls"]): r for r in found}


def word(row):
    correction = json.loads(row.episode)["correction"]
    assert row.is_corrected == bool(correction)
    return row.score, correction and correction["content"], row.comment


def drawn(files, split):
    return [Episode.from_task(task.fields) for task in TASKS.read(files.tasks(split))]


def receipts(files, split):
    return [episode.calls[0].receipt for episode in drawn(files, split)]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([], (None, None, None)),
        ([{"comment": "hm"}], (None, None, "hm")),
        ([{"score": 1}, {"comment": "hm"}], (1, None, "hm")),
        ([{"score": 1, "comment": "hm"}, {"score": 0}], (0, None, "hm")),
        ([{"score": 1, "at": 2}, {"score": 0}], (1, None, None)),
        ([{"correction": said("b")}], (0, "b", None)),
        ([{"score": 1}, {"correction": said("b")}], (0, "b", None)),
        ([{"correction": said("b"), "score": 0.75}], (0.75, "b", None)),
        ([{"correction": said("b")}, {"score": 0.25}], (0.25, "b", None)),
        ([{"correction": said("b")}, {"score": 1}], (1, None, None)),
        ([{"correction": said("b")}, {"correction": said(' {"x":1}')}], (1, None, None)),
        ([{"correction": said('{"x": true}')}], (0, '{"x": true}', None)),
    ],
)
def test_the_last_word_wins_field_by_field(files, given, expected):
    feedback = [Feedback(**{"at": 1, "receipt": "r", **each}) for each in given]
    add(files, [served("r", reply='{"x": 1}')], feedback)
    assert word(row := rows(files)["r"]) == expected
    assert row.labelled_by == (None if expected[0] is None else "people")


def test_a_rated_sessions_replies_are_one_episode_but_for_those_rated_themselves(files):
    calls = [served(name, START + at, session="s") for at, name in enumerate("abcd")]
    unrated = [served(name, session="t") for name in "ef"]
    feedback = [
        Feedback(1, "b", score=1),
        Feedback(2, session="s", correction=said("z")),
        Feedback(3, "c", comment="odd"),
    ]
    add(files, [*reversed(calls), *unrated], feedback)
    found = rows(files)
    assert {name: word(row) for name, row in found.items()} == {
        "a c d": (0, "z", "odd"),
        "b": (1, None, None),
        "e": (None, None, None),
        "f": (None, None, None),
    }
    whole = found["a c d"]
    expected = Episode(whole.episode_id, [calls[0], *calls[2:]], 0.0, said("z"), "people")
    assert json.loads(whole.episode) == asdict(expected)


@pytest.mark.parametrize(("own", "correction"), [(0, "z"), (1, None)])
def test_a_sessions_correction_is_of_its_last_reply_alone(files, own, correction):
    calls = [served("a", session="s"), served("b", START + 1, session="s")]
    add(files, calls, [Feedback(1, "b", score=own), Feedback(2, session="s", correction=said("z"))])
    found = rows(files)
    assert (word(found["a"]), word(found["b"])) == ((0, None, None), (own, correction, None))


def test_a_label_that_the_reply_gave_is_a_like_and_the_design_counts_the_unrated(files):
    schema = {"type": "object", "properties": {"team": {"enum": [*"xy"]}}, "required": ["team"]}
    calls = [served(name, reply='{"team": "x"}', user="u") for name in "xyz"]
    form = {"type": "json_schema", "json_schema": {"name": "route", "schema": schema}}
    calls = [replace(each, call=replace(each.call, response_format=form)) for each in calls]
    add(files, calls, [Feedback(1, name, correction=said(name)) for name in "xy"])
    found = rows(files)
    assert (word(found["x"]), word(found["y"])) == ((1, None, None), (0, "y", None))
    add_enough(files)
    freeze_now(files)
    unrated_share = HoldoutDesign.read(files.design).unrated_share
    assert unrated_share == 1 / len(read_index(files.snapshot, "score"))


def test_feedback_is_of_the_first_choice(files):
    add(files, [served("r", choice=n, session="s") for n in (1, 0)], [Feedback(1, "r", score=1)])
    add(files, feedback=[Feedback(1, session="s", score=0)])
    add_enough(files)
    freeze_now(files)
    index = read_index(files.snapshot, "episode_id", "session", "score").to_pylist()
    assert [row["score"] for row in index if row["session"]] == [1, None]
    assert len({row["episode_id"] for row in index}) == len(index)


def test_a_sessions_calls_without_a_user_are_that_users(files):
    (user,) = users_in("test", 1)
    add(files, [served("a", session="s"), served("b", START + 1, session="s", user=user)])
    for rating in ([], [Feedback(1, session="s", score=1)]):
        add(files, feedback=rating)
        for row in rows(files).values():
            episode = Episode.from_task({"episode": json.loads(row.episode)})
            assert (row.voter, episode.voter, row.split) == (*[user_hash(user)] * 2, "test")


def test_users_who_share_a_sessions_name_share_no_episode(files):
    calls = [served(name, session="s", user=name) for name in "ab"]
    add(files, calls, [Feedback(1, session="s", score=1)])
    assert {name: row.voter for name, row in rows(files).items()} == {n: user_hash(n) for n in "ab"}


def test_a_sessions_window_closes_with_its_last_call(files):
    now = time.time()
    calls = [served("a", session="s"), served("b", now, session="s"), served("c"), served("d", now)]
    add(files, calls, [Feedback(now, session="s", score=1), Feedback(now, "c", score=1)])
    found = survey(files)
    assert list(rows(files)) == ["c"]
    assert (found.replies, found.open_replies, found.open_rated) == (1, 3, 1)
    assert list(rows(files, wait_hours=0)) == ["a b", "c", "d"]


def test_a_cut_is_the_same_until_what_it_holds_changes(files, monkeypatch):
    add(files, [served("a"), served("b", session="s")])
    seen, now = [survey(files).identity], time.time()
    monkeypatch.setattr(time, "time", lambda: now + 9 * DAY)
    add(files, [served("open", time.time())], [Feedback(1, "open", score=1)])
    add(files, feedback=[Feedback(1, session="not yet", score=1)])
    assert survey(files).identity == seen[0]
    for change in (
        {"calls": [served("c")]},
        {"feedback": [Feedback(1, "a", score=1)]},
        {"feedback": [Feedback(1, session="s", score=1)]},
    ):
        add(files, **change)
        seen.append(survey(files).identity)
    with TrafficLog(TrafficLog.folder_of(files)) as log:
        log.db.execute("DELETE FROM calls WHERE receipt = 'c'")
    assert len({*seen, survey(files).identity}) == 5


def test_until_pins_a_cut(files):
    pinned = {"until": "2024-10-06T00:00:00", "wait_hours": 24}
    add(files, [served("a", session="s"), served("b", START + 1.5 * DAY)])
    before = survey(files, **pinned).identity
    late = START + 2 * DAY + 1
    add(files, [served("c", late, session="s")], [Feedback(late, "a", score=1)])
    assert survey(files, **pinned).identity == before
    assert {name: row.score for name, row in rows(files, **pinned).items()} == {"a": None}


def test_too_little_traffic_says_what_is_lacking(files):
    with pytest.raises(NotEnoughData):
        survey(files).check()
    assert not TrafficLog.folder_of(files).exists()
    add_rated(files, [*users_in("train", 1), *users_in("test", 1)], each=3)
    add_rated(files, users_in("val", 1), at=time.time())
    assert survey(files).shortfall == {"val": 1, "test": 1}
    add_enough(files, at=START + 9)
    survey(files).check()


def test_what_comes_after_the_cut_stays_out_and_an_unchanged_day_keeps_its_bytes(files):
    add_enough(files)
    cut = present_cut(files, TrafficSettings(wait_hours=0))[0]
    freeze_now(files)
    first = {path: path.read_bytes() for path in files.runs.rglob("*.parquet")}
    add_enough(files, at=START - DAY)
    add_enough(files, at=START + DAY)
    freeze_now(files)
    days = days_of(files.snapshot)
    assert [day.stem for day in days] == ["2024-10-03", "2024-10-04", "2024-10-05"]
    assert days[1].read_bytes() == first[days[1]]
    add(files, feedback=[Feedback(1, f"{users_in('val', 1)[0]}/{START}", score=0)])
    freeze_now(files, cut=cut)
    assert {path: path.read_bytes() for path in files.runs.rglob("*.parquet")} == first


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([500], [500]),
        ([500, 2], [2, 2]),
        ([500, 500, 1, 1, 1], [20, 20, 1, 1, 1]),
        ([500, 10, 10, 10, 10], [30, 10, 10, 10, 10]),
    ],
)
def test_no_voter_outvotes_the_rest(counts, expected):
    voters = map(user_hash, users_in("train", len(counts)))
    assert list(quotas(dict(zip(voters, counts, strict=True))).values()) == expected


def test_only_a_loud_voters_newest_episodes_are_drawn(files):
    add_enough(files)
    loud = users_in("train", 3)[-1]
    add_rated(files, [loud], each=50)
    freeze_now(files)
    own = [receipt for receipt in receipts(files, "train") if receipt.startswith(f"{loud}/")]
    assert own == [f"{loud}/{START + 48}", f"{loud}/{START + 49}"]
    assert sum(read_index(files.snapshot, "is_capped")[0].to_pylist()) == 48


def test_training_takes_the_newest_and_replays_all_earlier_days(files):
    add_enough(files)
    users = users_in("train", 22)[2:]
    for day in range(1, 6):
        add_rated(files, users, at=START + day * DAY)
    add(files, [served(f"unrated {n}", START + n, user=users[0]) for n in range(50)])
    freeze_now(files, max_episodes=40)
    episodes = drawn(files, "train")
    days = [(e.calls[0].call.started_at - START) // DAY for e in episodes if e.score is not None]
    assert (len(days), days.count(5)) == (40, 20)
    assert {*days} >= {1, 2, 3, 4}
    unrated = [episode.calls[0].receipt for episode in episodes if episode.score is None]
    assert unrated == [f"unrated {n}" for n in range(10, 50)]
    assert [e.to_task() for e in episodes] == list(TASKS.read(files.tasks("train")))
    assert all(episode.calls[0].call.prompt_ids for episode in episodes)


def test_held_out_tasks_are_dealt_over_voters_and_fit_the_store(files):
    add_rated(files, [*users_in("train", 1), *users_in("val", 1)])
    first, second, third = users_in("test", 3)
    add_rated(files, [first], each=3, at=START + 20)
    add_rated(files, [second], each=3, at=START + 10)
    add_rated(files, [third])
    add_rated(files, [third], at=START + 30, question="x" * MAX_TASK_CHARACTERS)
    add(files, [served("unrated", START + 40, user=first)])
    freeze_now(files, test_tasks=4)
    dealt = [(first, 22), (second, 12), (third, 0), (first, 21)]
    assert receipts(files, "test") == [f"{user}/{START + at}" for user, at in dealt]
    tasks, design = list(TASKS.read(files.tasks("test"))), HoldoutDesign.read(files.design)
    for task, episode in zip(tasks, drawn(files, "test"), strict=True):
        check_task(task.fields)
        call = episode.calls[0].call
        assert call.prompt_ids == call.completion_ids == call.logprobs == []
    assert design.families == {tasks[at].task_id: user_hash(first) for at in (0, 3)}
    assert design.largest_family == 2


def test_long_episodes_are_drawn_only_while_there_is_room(files, monkeypatch):
    monkeypatch.setattr(drawing, "MAX_CHARACTERS", MAX_TASK_CHARACTERS + 10_000)
    add_enough(files)
    add_rated(files, users_in("train", 7)[2:], at=START + 1, question="x" * 2**20)
    freeze_now(files)
    assert len(receipts(files, "train")) == 2 + 4


def test_metadata_with_few_values_or_a_name_in_the_settings_makes_slices(files):
    users = [*users_in("train", 40), *users_in("val", 2), *users_in("test", 6)]
    for n, user in enumerate(users):
        metadata = {"domain": "ab"[n % 2], "voter": "xy"[n % 2], "trace": str(n), "shop": str(n)}
        add_rated(files, [user], metadata=metadata)
    freeze_now(files, slices=["metadata.shop"])
    tasks = list(TASKS.read(files.tasks("test")))
    assert {*tasks[0].fields} == {"voter", "episode", "domain", "metadata.voter", "shop"}
    assert {task.fields["voter"] for task in tasks} == {*map(user_hash, users[-6:])}
    slices = {(s.field, s.value): s.task_ids for s in HoldoutDesign.read(files.design).slices}
    assert slices["domain", "a"] == sorted(t.task_id for t in tasks if t.fields["domain"] == "a")
    with pytest.raises(UnknownName):
        freeze_now(files, slices=["shoe"])
