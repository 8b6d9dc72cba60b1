"""How much of a calculator run's test gain is only the reply's format. Run it in the project.

Both versions' recorded test replies are scored again with no regard for format: a rollout is
right if the first expression in its first reply, or the last number in its last, is the answer.
"""

import json
import re
from fractions import Fraction
from pathlib import Path
from statistics import fmean

import etude
from etude.agents.arithmetic import calculate
from etude.agents.calculator import is_correct
from etude.evaluation.scores import estimate_mean

EXPRESSION = re.compile(r"[(\d][\d.() ]*(?:[-+*/][\d.() ]+)+")
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def first_expression(reply: str) -> Fraction | None:
    found = EXPRESSION.search(reply.replace("$", ""))
    text = found[0].strip(" .") if found else ""
    try:
        return calculate(text + ")" * (text.count("(") - text.count(")")))
    except ValueError:
        return None


def last_number(reply: str) -> Fraction | None:
    numbers = NUMBER.findall(reply)
    return Fraction(numbers[-1]) if numbers else None


def scores(version: str) -> dict[str, list[float]]:
    rollouts, calls, _ = etude.load(version, split="test")
    replies = calls.response.map(lambda text: json.loads(text)["content"]).groupby(calls.rollout_id)
    first, last = replies.first(), replies.last()
    columns: dict[str, list[float]] = {"reward": [], "well formed": [], "any format": []}
    for rollout in rollouts.itertuples():
        answers = first_expression(first[rollout.rollout_id]), last_number(last[rollout.rollout_id])
        columns["reward"].append(rollout.reward)
        columns["well formed"].append(json.loads(rollout.metrics)["well_formed"])
        columns["any format"].append(any(is_correct(a, json.loads(rollout.task)) for a in answers))
    return columns


def main() -> None:
    best = json.loads(Path("report/metrics.json").read_text())["best"]
    before, after = scores("v0"), scores(best)
    for name in before:
        gain = estimate_mean(
            [[float(b - a)] for a, b in zip(before[name], after[name], strict=True)]
        )
        print(
            f"{name:<12} v0 {fmean(before[name]):.3f}  {best} {fmean(after[name]):.3f}  "
            f"gain {gain.mean:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})"
        )


if __name__ == "__main__":
    main()
