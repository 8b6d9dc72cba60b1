"""Small ALFWorld games of all six types, on the domain and grammar that its package holds."""

import importlib.util
import json
from pathlib import Path

PLACED = "(objectType ?o {kind}Type) (receptacleType ?r DeskType) (inReceptacle ?o ?r)"
GOALS = {
    "pick_and_place_simple": ("put a {thing} in desk", PLACED),
    "pick_clean_then_place_in_recep": ("put a clean {thing} in desk", PLACED + " (isClean ?o)"),
    "pick_heat_then_place_in_recep": ("put a hot {thing} in desk", PLACED + " (isHot ?o)"),
    "pick_cool_then_place_in_recep": ("put a cool {thing} in desk", PLACED + " (isCool ?o)"),
    "pick_two_obj_and_place": (
        "put two {thing} in desk",
        "(inReceptacle {kind}_bar_1 Desk_bar_1) (inReceptacle {kind}_bar_2 Desk_bar_1)",
    ),
    "look_at_obj_in_light": (
        "look at {thing} under the desklamp",
        "(objectType ?o {kind}Type) (holds agent1 ?o) (isToggled DeskLamp_bar_1)",
    ),
}
FURNITURE = ("Desk", "Shelf", "Fridge", "Microwave", "SinkBasin")


def problem(kind, goal):
    things = [f"{kind}_bar_1", f"{kind}_bar_2"]
    facts = [
        "(atLocation agent1 loc_bar_9) (openable Fridge_bar_1)",
        "(objectType DeskLamp_bar_1 DeskLampType) (toggleable DeskLamp_bar_1)",
        "(inReceptacle DeskLamp_bar_1 Desk_bar_1) (objectAtLocation DeskLamp_bar_1 loc_bar_0)",
    ]
    for at, name in enumerate(FURNITURE):
        facts += [
            f"(receptacleAtLocation {name}_bar_1 loc_bar_{at})",
            f"(receptacleType {name}_bar_1 {name}Type) (canContain {name}Type {kind}Type)",
        ]
    for thing in things:
        facts += [
            f"(objectType {thing} {kind}Type) (inReceptacle {thing} Shelf_bar_1)",
            f"(objectAtLocation {thing} loc_bar_1)",
            *(f"({can}able {thing})" for can in ("pickup", "clean", "heat", "cool")),
        ]
    return f"""(define (problem small) (:domain alfred)
        (:objects agent1 - agent {" ".join(things)} DeskLamp_bar_1 - object
            {kind}Type DeskLampType KnifeType ButterKnifeType - otype
            {" ".join(f"{name}_bar_1" for name in FURNITURE)} - receptacle
            {" ".join(f"{name}Type" for name in FURNITURE)} - rtype
            {" ".join(f"loc_bar_{at}" for at in (0, 1, 2, 3, 4, 9))} - location)
        (:init {" ".join(facts)})
        (:goal (exists (?o - object ?r - receptacle) (and {goal.format(kind=kind)}))))"""


def write_game(folder, task_type, kind="Apple", solvable=True):
    data = Path(importlib.util.find_spec("alfworld").origin).with_name("data")
    wording, goal = GOALS[task_type]
    grammar = (data / "alfred.twl2").read_text()
    game = {
        "pddl_domain": (data / "alfred.pddl").read_text(),
        "grammar": grammar.replace("UNKNOWN GOAL", wording.format(thing=kind.lower())),
        "pddl_problem": problem(kind, goal),
        "solvable": solvable,
    }
    folder.mkdir(parents=True)
    (folder / "game.tw-pddl").write_text(json.dumps(game))
    (folder / "traj_data.json").write_text(json.dumps({"task_type": task_type}))


def write_games(folder):
    """As alfworld-download lays them out. Each split has a thing of its own."""
    for split, kind in (("train", "Apple"), ("valid_seen", "Egg"), ("valid_unseen", "Mug")):
        for task_type in GOALS:
            write_game(folder / "json_2.1.1" / split / f"{task_type}-{kind}/trial", task_type, kind)
    return folder
