"""Failures, by whose they are to mend."""

import difflib
from collections.abc import Iterable


class EtudeError(Exception):
    """A failure whose message says all that a user needs, so no traceback is shown."""

    exit_status = 1


class InputError(EtudeError):
    """Bad settings or data. The message names the file, the place and the mend."""

    exit_status = 2


class Damaged(InputError):
    """A file that Etude wrote is missing, or no longer what it was."""


class OutOfBudget(EtudeError):
    """`max_hours` or `max_auxiliary_tokens` is used up. The stage's work so far is kept."""

    exit_status = 3


class PassingFault(EtudeError):
    """An outage or a kill: the same command may succeed later, so flows try it again."""

    exit_status = 4


class Preempted(PassingFault):
    """A cluster's scheduler wants the machine back. The stage's work so far is kept."""


class ProjectBusy(EtudeError):
    """Another run has the project, and this one has touched nothing."""

    exit_status = 5


class PolicyFailure(Exception):
    """Raised by an agent when the model is to blame: the rollout scores `task.failure_reward`.

    Any other exception counts as an infrastructure error, which is retried and never scored.
    """


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or all of them when none is near."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lowercase, n=1):
        return f"Did you mean '{by_lowercase[near[0]]}'?"
    return f"Choose from: {', '.join(sorted(by_lowercase.values())) or '(nothing)'}."
