"""Rooms, their bookings and requests for one, and the rule that chooses a room."""

from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, StringConstraints, ValidationError

from etude.data.files import read_file
from etude.data.rows import Row
from etude.schema.errors import Conflict, InvalidValue, MissingValue

NO_ROOM = "No Room"

Model = TypeVar("Model", bound=BaseModel)


def read_day(text: object) -> date:
    try:
        return date.fromisoformat(str(text).strip())
    except ValueError:
        raise ValueError("write the date as YYYY-MM-DD") from None


def _read_time(text: object) -> time:
    try:
        return datetime.strptime(str(text).strip(), "%H:%M").time()
    except ValueError:
        raise ValueError("write the time as HH:MM, on the 24-hour clock") from None


# Pydantic's own readers would take a number for a count of seconds.
Day = Annotated[date, BeforeValidator(read_day)]
Time = Annotated[time, BeforeValidator(_read_time)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Item = Annotated[Name, StringConstraints(to_lower=True)]


class Booking(NamedTuple):
    day: Day
    time: Time
    minutes: Count

    @property
    def start(self) -> datetime:
        return datetime.combine(self.day, self.time)

    @property
    def end(self) -> datetime:
        return self.start + timedelta(minutes=self.minutes)

    def overlaps(self, other: "Booking") -> bool:
        return self.start < other.end and other.start < self.end


class Request(BaseModel):
    date: Day
    time: Time
    duration_min: Count
    attendees: Count
    needs: list[Item]
    accessible_required: bool


class Room(BaseModel):
    id: Name
    capacity: Count
    equipment: list[Item]
    accessible: bool
    distance_m: Annotated[float, Field(ge=0)]
    booked: list[Booking]

    def suits(self, request: Request) -> bool:
        meeting = Booking(request.date, request.time, request.duration_min)
        return (
            self.capacity >= request.attendees
            and set(request.needs) <= set(self.equipment)
            and (self.accessible or not request.accessible_required)
            and not any(meeting.overlaps(booking) for booking in self.booked)
        )


def choose(rooms: Iterable[Room], request: Request) -> str:
    """The smallest room that suits, and of those the nearest."""
    suitable = [room for room in rooms if room.suits(request)]
    best = min(suitable, key=lambda room: (room.capacity, room.distance_m), default=None)
    return best.id if best else NO_ROOM


def read_rooms(path: Path) -> list[Room]:
    return to_rooms(read_file(path))


def to_rooms(rows: Iterable[Row]) -> list[Room]:
    rooms, taken = [], {NO_ROOM.casefold()}
    for row in rows:
        room = validated(Room, row)
        if room.id.casefold() in taken:
            raise Conflict(f"{row.place}: the id '{room.id}' is taken. Rename this room.")
        taken.add(room.id.casefold())
        rooms.append(room)
    return rooms


def validated(model: type[Model], row: Row) -> Model:
    try:
        return model.model_validate(row.values)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "it"
        if problem["type"].startswith("missing"):
            raise MissingValue(f"{row.place}: '{field}' is missing. Add it.") from None
        hint = problem["msg"].removeprefix("Value error, ")
        raise InvalidValue(f"{row.place}: {field} is {problem['input']!r:.60}: {hint}.") from None
