"""The real ScienceWorld, in its JVM."""

from contextlib import closing

import psutil
import pytest

import etude
from etude.envs.scienceworld import ScienceWorld
from etude.envs.simulator import Simulator
from etude.schema.errors import MissingValue, NotInstalled
from etude.schema.tables import TASKS
from tests.support.processes import is_gone, wait_until

PLANT = {"task_name": "find-plant", "variation": 3}


@pytest.fixture(scope="module")
def world():
    with closing(Simulator("scienceworld", {"task_num": 25})) as simulator:
        yield simulator
        family = psutil.Process(simulator.process.pid).children(recursive=True)
        assert "java" in {process.name() for process in family}
    assert wait_until(lambda: all(is_gone(process.pid) for process in family))


def test_the_official_variations_are_never_mixed(world):
    splits = [world.call("tasks", split) for split in ("train", "val", "test")]
    assert {task["task_name"] for split in splits for task in split} == {"power-component"}
    assert [len(split) for split in splits] == [10, 5, 5]
    assert sorted(task["variation"] for split in splits for task in split) == list(range(20))


@pytest.mark.parametrize("task", [PLANT, {"task_name": "power-component", "variation": 17}])
def test_gold_paths_score_100(world, task):
    steps = [world.call("reset", task)]
    while not steps[-1].done and len(steps) < 60:
        steps.append(world.call("step", world.call("expert")))
    assert (steps[-1].won, steps[-1].metrics) == (True, {"score": 100})
    assert sum(step.reward for step in steps) == pytest.approx(1)


def test_a_wrong_focus_scores_nothing_and_a_reset_repeats_itself(world):
    first = world.call("reset", PLANT)
    assert "plant" in first.goal
    assert "focus on air" in world.call("valid_actions")
    last = world.call("step", "focus on air")
    assert (last.done, last.won, last.reward, last.metrics) == (True, False, 0, {"score": 0})
    assert world.call("reset", PLANT) == first


def test_an_ambiguous_request_swallows_no_action(world):
    world.call("reset", PLANT)
    answers = (world.call("step", f"look at {thing}") for thing in ("door", "chair", "bed"))
    assert any(answer.observation.startswith("Ambiguous request") for answer in answers)
    assert world.call("step", "inventory").observation.startswith("In your inventory")


def test_the_preset_takes_whole_splits_and_records_the_expert(project):
    project.params["task"] = {"preset": "scienceworld", "options": {"simulators": 1}}
    project.set(
        data={"generated_tasks": 2000},
        evaluate={"val_tasks": 100, "test_tasks": 200},
        algorithm={"preset": "sft", "teacher": "expert"},
        collect={"tasks": 2, "group_size": 1},
    )
    project.prepare()
    project.stage("collect", "v1")
    sizes = [len(list(TASKS.read(project.files.tasks(s)))) for s in ("train", "val", "test")]
    assert sizes == [150, 75, 75]
    assert etude.load("v1", project=project.root).rollouts.reward.tolist() == pytest.approx([1, 1])


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(MissingValue, match=r"`task_name`.*`task_num`"):
        ScienceWorld.check()
    monkeypatch.setenv("JAVA_HOME", "/nowhere")
    with pytest.raises(NotInstalled, match="JAVA_HOME"):
        ScienceWorld.check(task_num=-1)
