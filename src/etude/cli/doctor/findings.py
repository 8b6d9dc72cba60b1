"""What a check finds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from etude.schema.errors import EtudeError

Status = Literal["ok", "note", "warn", "FAIL", "skip"]
GIB = 2**30


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report."""

    status: Status
    subject: str
    text: str

    def __str__(self) -> str:
        return f"{self.status:<4}  {self.subject}: {' '.join(self.text.split())}"


class Check:
    """The findings about one subject."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self.findings: list[Finding] = []

    def say(self, text: str, status: Status = "ok") -> None:
        self.findings.append(Finding(status, self._subject, text))


@contextmanager
def checking(subject: str) -> Iterator[Check]:
    """A check in which whatever goes wrong is one more finding, so that the others still run."""
    check = Check(subject)
    try:
        yield check
    except EtudeError as error:
        check.say(str(error), "FAIL")
    except Exception as error:
        check.say(f"the check itself failed with {type(error).__name__}: {error}", "FAIL")
