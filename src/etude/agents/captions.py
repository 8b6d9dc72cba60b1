"""How the player shows an episode to the model, and reads its replies."""

import difflib
import re
from dataclasses import dataclass, field
from typing import Literal

from etude.schema.records import Json

Captioner = Literal["cot", "naive"]

RULES: dict[Captioner, str] = {
    "cot": "Think inside <think> and </think>, then give one action inside <action> and </action>.",
    "naive": "Reply with one action, and nothing else.",
}
_ACTION = re.compile(r"<action>(.*?)</action>", re.DOTALL)
_THOUGHT = re.compile(r"\s*<think>.*</think>\s*<action>", re.DOTALL)


def read_action(reply: Json, captioner: Captioner) -> tuple[str | None, bool]:
    """The action if there is exactly one, and whether the reply had the form that was asked for."""
    text = reply["content"] or ""
    if captioner == "naive":
        return text.strip() or None, bool(text.strip())
    # An action that is only thought about is not taken.
    actions = [action.strip() for action in _ACTION.findall(text.rpartition("</think>")[2])]
    if len(actions) != 1 or not actions[0]:
        return None, False
    return actions[0], bool(_THOUGHT.match(text) or reply.get("reasoning_content"))


def write_action(action: str, captioner: Captioner) -> str:
    return (
        action
        if captioner == "naive"
        else f"<think>Next: {action}.</think><action>{action}</action>"
    )


def nearest(action: str, valid: list[str]) -> str:
    by_lowercase = {choice.lower(): choice for choice in valid}
    near = difflib.get_close_matches(action.lower(), by_lowercase, n=1, cutoff=0)
    return by_lowercase[near[0]] if near and action not in valid else action


@dataclass
class Episode:
    system: str
    goal: str
    observations: list[str]
    replies: list[Json] = field(default_factory=list)  # as the model said them
    actions: list[str] = field(default_factory=list)  # as they were taken

    def as_chat(self) -> list[Json]:
        first, *later = self.observations
        messages = [self._opening(), _user(self.goal, first)]
        for reply, observation in zip(self.replies, later, strict=True):
            messages += [reply, _user(observation)]
        return messages

    def as_single(self, steps: int | None) -> list[Json]:
        """With the last `steps` steps, or all."""
        past = [
            f"Step {number}\nObservation: {observation}\nAction: {action}"
            for number, (observation, action) in enumerate(
                zip(self.observations, self.actions, strict=False), 1
            )
        ]
        shown = past if steps is None else past[max(0, len(past) - steps) :]
        present = f"Step {len(past) + 1}\nObservation: {self.observations[-1]}"
        return [self._opening(), _user(self.goal, *shown, present)]

    def _opening(self) -> Json:
        return {"role": "system", "content": self.system}


def _user(*paragraphs: str) -> Json:
    return {"role": "user", "content": "\n\n".join(filter(None, paragraphs))}
