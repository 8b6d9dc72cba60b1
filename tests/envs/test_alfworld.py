"""The real ALFWorld, with its planner, on generated games and public ones."""

import json
from contextlib import closing

import pytest

import etude
from etude.envs.alfworld import AlfWorld
from etude.envs.simulator import Simulator
from etude.schema.errors import (
    Inaccessible,
    InvalidValue,
    Malformed,
    NotFound,
    NotInstalled,
)
from etude.schema.tables import TASKS
from tests.support.households import GOALS, write_game, write_games
from tests.support.talker import talking

HEAT, PLACE = "pick_heat_then_place_in_recep", "pick_and_place_simple"


@pytest.fixture(scope="module")
def games(tmp_path_factory):
    return write_games(tmp_path_factory.mktemp("games"))


@pytest.fixture(scope="module")
def house(games):
    with closing(Simulator("alfworld", {"games": str(games)})) as simulator:
        yield simulator


def follow_the_expert(house):
    steps = []
    while len(steps) < 50 and not (steps and steps[-1].done):
        action = house.call("expert")
        assert action in house.call("valid_actions")
        steps.append(house.call("step", action))
    return steps


@pytest.mark.parametrize("task_type", GOALS)
def test_the_planner_wins_each_type(house, task_type):
    [task] = [task for task in house.call("tasks", "test") if task["task_type"] == task_type]
    first = house.call("reset", task)
    assert first.goal == f"Your task is to: {GOALS[task_type][0].format(thing='mug')}."
    assert first.observation.startswith("You are in the middle of a room.")
    *before, last = follow_the_expert(house)
    assert (last.won, last.reward, last.metrics) == (True, 1, {f"success_{task_type}": 1})
    assert {(step.won, step.reward) for step in before} == {(False, 0)}


def test_the_planner_goes_on_from_wherever_the_player_has_strayed(house):
    house.call("reset", {"game": f"train/{HEAT}-Apple/trial"})
    house.call("step", house.call("expert"))
    assert house.call("step", "dance").observation == "Nothing happens."
    assert "closed" in house.call("step", "go to fridge 1").observation
    assert follow_the_expert(house)[-1].won


@pytest.mark.parametrize(("game", "length"), [("hot-apple", 7), ("hot-potato", 6)])
def test_the_public_games_are_won(house, test_data, game, length):
    house.call("reset", {"game": str(test_data / "alfworld" / game)})
    steps = follow_the_expert(house)
    assert (len(steps), steps[-1].metrics) == (length, {f"success_{HEAT}": 1})


def test_the_games_are_those_that_alfworlds_own_loader_takes(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    from alfworld.agents.environment.alfred_tw_env import AlfredTWEnv

    for name in ("good", "movable", "AppleSliced", "undescribed"):
        write_game(tmp_path / "train" / name, HEAT)
    (tmp_path / "train/undescribed/traj_data.json").unlink()
    write_game(tmp_path / "train/unsolvable", HEAT, solvable=False)
    write_game(tmp_path / "train/other", PLACE)
    config = {
        "env": {"goal_desc_human_anns_prob": 0, "task_types": [4]},
        "dataset": {"data_path": str(tmp_path / "train"), "num_train_games": -1},
    }
    ours = [str(tmp_path / task["game"]) for task in AlfWorld(task_types=[HEAT]).tasks("train")]
    assert ours == AlfredTWEnv(config).game_files == [str(tmp_path / "train/good/game.tw-pddl")]


def test_the_preset_has_the_official_splits_the_expert_and_success_by_type(project, games):
    settings = {"games": str(games), "task_types": [HEAT, PLACE]}
    project.params["task"] = {"preset": "alfworld", "options": {"settings": settings}}
    project.set(algorithm={"preset": "sft", "teacher": "expert"}, collect={"tasks": 2})
    project.set(collect={"group_size": 1}, tracking={"monitors": []})
    project.prepare()
    project.stage("collect", "v1")
    folders = [
        {task.fields["game"].split("/")[0] for task in TASKS.read(project.files.tasks(split))}
        for split in ("train", "val", "test")
    ]
    assert folders == [{"train"}, {"valid_seen"}, {"valid_unseen"}]
    assert etude.load("v1", project=project.root).rollouts.reward.tolist() == [1, 1]

    def never_heats(question):
        if "On the shelf" in question:
            return "take egg 1 from shelf 1"
        moves = {"You pick up": "go to desk 1", "You arrive at desk": "move egg 1 to desk 1"}
        return next((m for seen, m in moves.items() if seen in question), "go to shelf 1")

    with talking(never_heats) as model:
        project.params["sampler"] = {"preset": "openai", **model.endpoint}
        project.params["algorithm"] = "baseline"
        project.set()
        project.prepare()
        project.stage("evaluate", "v0")
    found = project.json("runs/v0/eval/metrics.json")["metrics"]
    assert [found[f"success{name}"] for name in ("", f"_{HEAT}", f"_{PLACE}")] == [0.5, 0, 1]
    assert found["steps"] == (4 + 50) / 2


def test_what_is_missing_or_damaged_is_named(tmp_path, monkeypatch):
    with pytest.raises(NotFound, match=r"nowhere.*alfworld-download"):
        AlfWorld.check(games="nowhere")
    with pytest.raises(InvalidValue, match="task_types"):
        AlfWorld.check(games=str(tmp_path), task_types=["heat"])
    write_game(tmp_path / "train/game", HEAT)
    world = AlfWorld(games=str(tmp_path))
    with pytest.raises(NotFound, match="valid_unseen"):
        list(world.tasks("test"))
    (game := tmp_path / "train/game/game.tw-pddl").write_text(json.dumps({"solvable": True}))
    with pytest.raises(Malformed, match="`grammar`"):
        world.reset(next(world.tasks("train")))
    game.write_text("{")
    with pytest.raises(Inaccessible, match=r"game\.tw-pddl"):
        list(world.tasks("train"))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(NotInstalled, match="`alfworld`"):
        AlfWorld.check(games=str(tmp_path))
