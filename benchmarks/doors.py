"""An exploration probe: four rooms in a row, where one door of three leads on and the rest out."""

import random

import etude

DOORS = ["red", "green", "blue"]
ROOMS = ["hall", "kitchen", "library", "cellar"]


def question(room):
    return f"You are in the {room}. Red, green or blue?"


class Doors:
    def __init__(self, seed):
        self._way = random.Random(seed).choices(DOORS, k=len(ROOMS))

    def tasks(self, split):
        """All are one house, since the probe is of finding the way, and not of generalising."""
        return [{"visit": f"{split} {number}"} for number in range(4)]

    def reset(self, task):
        self._depth = 0
        return self._look()

    def step(self, action):
        is_right = action == self._way[self._depth]
        self._depth += is_right
        if is_right and self._depth < len(ROOMS):
            return self._look()
        return etude.Step("", float(is_right), True, is_right, metrics={"depth": self._depth})

    def _look(self):
        return etude.Step(question(ROOMS[self._depth]), metrics={"depth": self._depth})

    def valid_actions(self):
        return DOORS

    def close(self):
        pass
