"""A real Gymnasium environment: walk right to the door. Projects under test get a copy."""

import os
import signal
import subprocess
from pathlib import Path

import gymnasium


class Corridor(gymnasium.Env):
    def __init__(self, length=3, journal=None):
        self.length, self.journal = length, journal
        self.observation_space = self.action_space = gymnasium.spaces.Text(
            99, charset="abcdefghijklmnopqrstuvwxyz0123456789 "
        )
        if journal:
            helper = subprocess.Popen(["sleep", "600"])
            with Path(journal).open("a") as file:
                print(os.getpid(), helper.pid, file=file)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        print("simulators print")
        self.place = 0
        return "at 0", self.info | {"goal": "reach the door"}

    @property
    def info(self):
        return {"valid_actions": ["go left", "r"], "expert_action": "r"}

    def step(self, action):
        if action == "crash" and not (mark := Path(f"{self.journal}.crashed")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "hang":
            signal.pause()
        self.place = max(0, self.place + {"r": 1, "go left": -1}.get(action, 0))
        is_there = self.place == self.length
        return f"at {self.place}", float(is_there), is_there, False, self.info


if "Corridor-v0" not in gymnasium.registry:
    gymnasium.register("Corridor-v0", entry_point=Corridor)
