"""Seeded requests for a meeting room, each in a made-up building of its own."""

import random
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import cycle

from etude.agents.bookings import NO_ROOM, Request, Room, choose
from etude.schema.records import Json, Split

_NAMES = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Oak", "Rowan", "Willow")
_EQUIPMENT = ("camera", "phone", "screen", "whiteboard")
_ROOMS = 4
# Left to chance, so many requests would have no room that always saying so would pay well.
_HAS_ROOM = (True, True, True, True, False)


def generate(split: Split, seed: int) -> Iterator[Json]:
    """An endless stream, in which every fifth request has no room."""
    rng = random.Random(f"{split} {seed}")
    for has_room in cycle(_HAS_ROOM):
        task = _task(rng)
        while (task["expected_choice"] != NO_ROOM) != has_room:
            task = _task(rng)
        yield task


def _task(rng: random.Random) -> Json:
    day = date(2030, 1, 1) + timedelta(days=rng.randrange(365))
    # No two rooms are equally far, so the rule never meets a tie.
    places = zip(rng.sample(_NAMES, _ROOMS), rng.sample(range(5, 60), _ROOMS), strict=True)
    rooms = [_room(rng, name, distance, day) for name, distance in places]
    request = {
        "date": day.isoformat(),
        "time": _time(rng),
        "duration_min": rng.choice((30, 45, 60, 90)),
        "attendees": rng.randint(2, 12),
        "needs": sorted(rng.sample(_EQUIPMENT, rng.randint(0, 2))),
        "accessible_required": rng.random() < 0.5,
    }
    choice = choose(map(Room.model_validate, rooms), Request.model_validate(request))
    return {"task_input": request, "rooms": rooms, "expected_choice": choice}


def _room(rng: random.Random, name: str, distance: int, day: date) -> Json:
    # Starts are two hours apart, so that a room is never booked twice over.
    hours = sorted(rng.sample(range(9, 17, 2), rng.randint(0, 3)))
    return {
        "id": name,
        "capacity": rng.choice((4, 6, 8, 12)),
        "equipment": sorted(rng.sample(_EQUIPMENT, rng.randint(1, 4))),
        "accessible": rng.random() < 0.7,
        "distance_m": distance,
        "booked": [[day.isoformat(), f"{h:02}:00", rng.choice((30, 60, 90))] for h in hours],
    }


def _time(rng: random.Random) -> str:
    return f"{rng.randint(9, 16):02}:{rng.choice((0, 15, 30, 45)):02}"
