"""The gate's tries, as a history's events have them."""

from dataclasses import dataclass

from etude.history.folder import History


@dataclass(frozen=True)
class Try:
    """One use of test tasks."""

    at: float
    number: int  # one more than any of its tasks had had
    passed_at: float | None = None


def tries_before(history: History, tasks: list[str], key: str | None = None) -> list[Try]:
    """The tries that one on these tasks pays for: the history's own, and others' on any of them.

    With `key`, they end with that try. Without, they are all so far.
    """
    own = _tries(history)
    if key is not None:
        own = own[: 1 + max(at for at, (name, _, _) in enumerate(own) if name == key)]
    found, asked = [each for _, _, each in own], set(tasks)
    last = [found.pop()] if key is not None else []
    for sibling in history.siblings:
        theirs = _tries(sibling)
        sets = {name for _, name, _ in theirs}
        shared = {name for name in sets if not asked.isdisjoint(sibling.test_set(name))}
        earlier = (t for _, name, t in theirs if name in shared)
        found += [each for each in earlier if not last or each.at < last[0].at]
    return sorted(found, key=lambda each: each.at) + last


def _tries(history: History) -> list[tuple[str, str, Try]]:
    """Each with its key and its test set."""
    found: list[tuple[str, str, Try]] = []
    latest: dict[str, int] = {}
    for event in history.events():
        if event.kind == "tried":
            latest[event.key] = len(found)
            made = Try(event.at, int(event.detail["number"]))
            found.append((event.key, event.detail["test_set"], made))
        elif (
            event.kind == "passed"
            and (at := latest.get(event.detail.get("try_key", ""))) is not None
        ):
            key, test_set, made = found[at]
            found[at] = key, test_set, Try(made.at, made.number, made.passed_at or event.at)
    return found
