"""What the Python examples share: the instructions, the tool and the reward."""

import re

from etude.agents.arithmetic import calculate, format_number

INSTRUCTIONS = "Solve the word problem with the calculator. End your answer with the number."
MAX_TURNS = 4


def calculator(expression: str) -> str:
    """Evaluate arithmetic, such as 16 * 230."""
    try:
        return format_number(calculate(str(expression)))
    except ValueError as error:
        return f"Error: {error}"


def score(reply: str | None, task: dict) -> float:
    """Only the last number counts, so a list of guesses earns nothing."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", (reply or "").replace(",", ""))
    return float(bool(numbers) and abs(float(numbers[-1]) - float(task["answer"])) < 1e-4)
