import json
import subprocess
import sys
from collections import Counter
from itertools import islice

import pytest

from etude.agents.room_requests import MeetingRequest, Room, choose, generate, to_rooms
from etude.agents.rooms import list_rooms
from etude.data.files import read_file
from etude.data.splits import make_splits
from etude.runner.spec import agent_hash
from etude.schema.errors import Conflict, InvalidValue, MissingValue
from etude.schema.records import Status

ROOMS = "task: rooms"
ELM = {
    "id": "Elm",
    "capacity": 4,
    "equipment": ["screen"],
    "accessible": True,
    "distance_m": 9,
    "booked": [["2030-05-06", "09:00", 60], ["2030-05-05", "23:30", 45]],
}
OAK = ELM | {"id": "Oak", "capacity": 8, "accessible": False, "equipment": [], "booked": []}
REQUEST = {
    "date": "2030-05-06",
    "time": "10:00",
    "duration_min": 30,
    "attendees": 3,
    "needs": [],
    "accessible_required": False,
}
TASK = {"task_input": REQUEST, "rooms": [ELM, OAK], "expected_choice": "Elm"}


def call(date):
    return f'<tool_call>{{"name": "list_rooms", "arguments": {{"date": "{date}"}}}}</tool_call>'


def with_file(path):
    return (
        f"task: {{preset: rooms, deps: ['{path}']}}\n"
        'resources: {rooms_file: {template: "${task.deps[0]}"}}\n'
    )


LOOK = call("2030-05-06")
LISTING = (
    "Elm: 4 seats; screen; accessible; 9 m away; booked 00:00-00:15, 09:00-10:00\n"
    "Oak: 8 seats; no equipment; not accessible; 9 m away; free all day"
)


@pytest.mark.parametrize(
    ("replies", "reward", "well_formed", "called_tool"),
    [
        ([LOOK, "Oak is larger.\nAnswer: **Elm**."], 1, 1, 1),
        ([LOOK, "elm"], 1, 1, 1),
        (["Answer: No Room"], 0, 1, 0),
        ([""], 0, 0, 0),
        ([LOOK, LISTING], 0, 0, 1),
        (["Answer: Elm or Oak"], 0, 0, 0),
        (["Answer: Oak\nAnswer: Elm"], 0, 0, 0),
        ([call("today"), "Answer: Elm"], 1, 0, 0),
        ([call("9999-12-31")], 0, 0, 1),
    ],
)
def test_replies_are_scored(play, replies, reward, well_formed, called_tool):
    rollout = play(ROOMS, TASK, *replies).rollout
    assert (rollout.status, rollout.reward) == (Status.SUCCEEDED, reward)
    assert rollout.metrics == {"well_formed": well_formed, "called_tool": called_tool}


def test_the_model_sees_the_request_and_that_days_bookings(play):
    question, _, result = play(ROOMS, TASK, LOOK, "Elm").calls[-1].messages
    assert "3 people on 2030-05-06 at 10:00, for 30 minutes" in question["content"]
    assert result["content"] == LISTING
    # The prompt ends with "Answer: No Room", which an echo must not be paid for.
    echoed = play(ROOMS, TASK | {"expected_choice": "No Room"}, question["content"])
    assert echoed.rollout.reward == 0
    assert list_rooms([Room(**ELM)], "2030-05-05").endswith("booked 23:30-24:00")


@pytest.mark.parametrize(
    ("params", "change", "message"),
    [
        ("", {"expected_choice": "Elms"}, "none of the rooms. Did you mean 'Elm'?"),
        ("", {"rooms": None}, "has no `rooms`. Name a file"),
        ("", {"task_input": REQUEST | {"time": 10}}, "time is 10: write the time as HH:MM"),
        ("resources: {prompt: {template: '{expected_choice}'}}", {}, "needs a value for"),
    ],
)
def test_a_task_that_cannot_be_asked_has_no_reward(play, params, change, message):
    rollout = play(f"{ROOMS}\n{params}", TASK | change, "Elm").rollout
    assert (rollout.status, rollout.reward) == (Status.ERRORED, None)
    assert message in rollout.error


def unbeaten(rooms, request):
    """Every room that the rule allows, found minute by minute and pair by pair."""

    def minutes(day, start, length):
        return {(day, int(start[:2]) * 60 + int(start[3:]) + n) for n in range(length)}

    wanted = minutes(request["date"], request["time"], request["duration_min"])
    fit = [
        (room["capacity"], room["distance_m"], room["id"])
        for room in rooms
        if request["attendees"] <= room["capacity"]
        if all(item in room["equipment"] for item in request["needs"])
        if room["accessible"] >= request["accessible_required"]
        if not any(wanted & minutes(*booking) for booking in room["booked"])
    ]
    return [one[2] for one in fit if not any(other[:2] < one[:2] for other in fit)] or ["No Room"]


def test_generated_answers_are_the_only_ones_that_the_rule_allows():
    tasks = list(islice(generate("train", 0), 500))
    for task in tasks:
        assert unbeaten(task["rooms"], task["task_input"]) == [task["expected_choice"]]
    assert Counter(task["expected_choice"] for task in tasks).most_common(1) == [("No Room", 100)]
    assert next(generate("train", 0)) == tasks[0]
    assert next(generate("train", 1)) not in tasks
    assert next(generate("test", 0)) not in tasks


def test_the_public_tasks_are_read_as_they_are_and_follow_the_rule(play, configure, test_data):
    folder = test_data / "room_tasks"
    params = f"{with_file(folder / 'rooms.json')}data: {{path: '{folder / 'room_tasks.jsonl'}'}}"
    run, rooms = configure(params).settings, to_rooms(read_file(folder / "rooms.json"))
    splits = make_splits(run.task, run.data, 10, 20, folder)
    tasks = [task.fields for members in splits.tasks.values() for task in members]
    assert len(tasks) == 57
    for task in tasks:
        assert choose(rooms, MeetingRequest(**task["task_input"])) == task["expected_choice"]
    replies = call(task["task_input"]["date"]), task["expected_choice"]
    transcript = play(params, task, *replies)
    assert transcript.rollout.reward == 1
    assert len(transcript.calls[-1].messages[-1]["content"].splitlines()) == len(rooms)


def test_editing_the_rooms_file_changes_the_agent(configure, tmp_path):
    task, hashes = configure(with_file("rooms.json")).settings.task, set()
    for rooms in ([ELM], [ELM, OAK]):
        (tmp_path / "rooms.json").write_text(json.dumps(rooms))
        hashes.add(agent_hash(task, tmp_path))
    assert len(hashes) == 2


@pytest.mark.parametrize(
    ("room", "kind", "message"),
    [
        (OAK | {"id": "elm"}, Conflict, "'elm'"),
        (OAK | {"id": "No Room"}, Conflict, "'No Room'"),
        ({"id": "Oak"}, MissingValue, "'capacity'"),
        (OAK | {"equipment": "screen"}, InvalidValue, "equipment .*'screen'"),
        (OAK | {"booked": [["06/05/2030", "09:00", 30]]}, InvalidValue, "booked.0.0 .* YYYY-MM-DD"),
        (OAK | {"booked": [["2030-05-06", "09:00", -30]]}, InvalidValue, "booked.0.2 .*-30"),
    ],
)
def test_a_bad_room_is_placed_in_its_file(tmp_path, room, kind, message):
    (path := tmp_path / "rooms.json").write_text(json.dumps([ELM, room]))
    with pytest.raises(kind, match=rf"rooms\.json, line 1, item 2: .*{message}"):
        to_rooms(read_file(path))


def test_the_agents_load_no_torch():
    modules = "etude.agents.rooms, etude.agents.room_requests, etude.agents.maths"
    code = f"import sys, {modules}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
