"""How often the canary errs, and how soon it decides: python benchmarks/canary_rates.py [RUNS]

Simulated users meet the two versions by the product's own hash, and the product's own rule judges
what they send, with default settings, while the canary's share grows as that rule says.
"""

import random
import sys
from collections import Counter
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from etude.config.gate import CanarySettings, GateSettings
from etude.gate.canary import terms_of
from etude.gate.live import judge
from etude.schema.canary import Assignment, Rating, Sign
from etude.utils.columns import table

HOUR, WEEK = 3600, 7 * 24 * 3600


@dataclass(frozen=True)
class World:
    """A week of sessions, each of a new user's unless `regulars` says otherwise."""

    gain: float = 0.0  # in the chance of a like, which for the champion is 0.7
    share: float = 0.1
    sessions: int = 4200
    rated: float = 1 / 3
    wait_hours: float = 24  # dislikes come after 1 hour on average, and likes after 12
    shift: float = 0.0  # of both versions' chance of a like, in mid-week
    regulars: float = 0.0  # the share of sessions from five users, who dislike all that they get
    eagerness: float = 1.0  # how many times as often the canary's users rate
    slice_gain: float | None = None  # in place of `gain`, on one slice
    slices: int = 5
    errors: tuple[float, float] = (0.02, 0.02)  # the champion's and the canary's
    length: float = 1.0  # how many times as long the canary's replies are
    looks: int = 4


class Ending(NamedTuple):
    outcome: str
    counted: int  # users whose ballots had closed, on both sides
    given: int  # ratings, with those that were still waiting
    met: int  # users of the canary


def play(world, seed):
    draw, ratings, signs, share = random.Random(seed), [], [], world.share
    canary = CanarySettings(share=share, wait_hours=world.wait_hours)
    terms = terms_of(GateSettings(canary=canary), has_passed=False)
    terms = terms.model_copy(update={"deadline": WEEK + terms.wait_seconds})
    served = int(world.sessions * terms.deadline / WEEK)
    for number in range(1, served + 1):
        now, topic = number / served * terms.deadline, draw.randrange(world.slices)
        is_regular = draw.random() < world.regulars
        side = Assignment.draw(str(seed), str(-draw.randrange(5) if is_regular else number), share)
        is_new = side.is_canary
        if draw.random() < world.errors[is_new]:
            signs.append(Sign(side, "error"))
        else:
            tokens = draw.lognormvariate(4, 1) * world.length**is_new
            signs.append(Sign(side, "reply", int(tokens)))
            gain = world.gain if topic or world.slice_gain is None else world.slice_gain
            chance = 0.7 + is_new * gain + (now > WEEK / 2) * world.shift
            score = float(draw.random() < chance and not is_regular)
            delay = draw.expovariate(1 / HOUR / (12 if score else 1)) * bool(world.wait_hours)
            if is_regular or draw.random() < world.rated * world.eagerness**is_new:
                ratings.append(Rating(side, str(number), now, now + delay, score, {"topic": topic}))
        if number % (world.sessions // world.looks) == 0 or number == served:
            given = [rating for rating in ratings if rating.given_at <= now]
            verdict = judge(terms, given, signs, now)
            share = max(share, verdict.share)
            if verdict.outcome != "open":
                break
    counted, met = sum(verdict.evidence["rated"].values()), verdict.evidence["users"]["canary"]
    return Ending(verdict.outcome, counted, len(given), met)


def row(name, world, runs):
    endings = [play(world, seed) for seed in range(runs)]
    counts = Counter(ending.outcome for ending in endings)
    shares = [f"{counts[outcome] / runs:.1%}" for outcome in ("worse", "better")]
    return name, str(runs), *shares, *(f"{median(e[at] for e in endings):,.0f}" for at in (1, 2, 3))


EQUAL = {
    "Equal": World(),
    "Equal, at an even split": World(share=0.5),
    "Equal; likes fall by 0.4 in mid-week": World(shift=-0.4),
    "Equal; five users send a fifth of the sessions": World(regulars=0.2),
    "Equal, but rated twice as often": World(eagerness=2),
}
EVEN, OFTEN = World(share=0.5, looks=168), World(looks=84)
UNEQUAL = {
    "Worse by 0.2, at an even split": replace(EVEN, gain=-0.2),
    "The same, rated at once": replace(EVEN, gain=-0.2, wait_hours=0),
    "Worse by 0.2": replace(OFTEN, gain=-0.2, looks=42),
    "Worse by 0.4": replace(OFTEN, gain=-0.4),
    "Better by 0.2": World(gain=0.2, looks=14),
    "The same, with 100 slices": World(gain=0.2, looks=14, slices=100),
    "Better by 0.1": World(gain=0.1, looks=7),
    "Better by 0.2, but worse by 0.6 on a slice": World(gain=0.2, slice_gain=-0.6, looks=14),
    "Fails half of its requests": World(errors=(0.02, 0.5), looks=840),
    "Ten times as long": World(length=10, looks=840),
}

if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 500
    rows = [row(name, world, runs) for name, world in EQUAL.items()]
    rows += [row(name, world, runs // 5) for name, world in UNEQUAL.items()]
    heads = "The canary", "runs", "rolled back", "promoted", "counted", "given", "met it"
    print(table([heads, *rows]))
