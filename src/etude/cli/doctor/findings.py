"""What a check finds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from etude.schema.errors import EtudeError

Status = Literal["ok", "note", "warn", "FAIL", "skip"]


@dataclass(frozen=True)
class Finding:
    status: Status
    subject: str
    text: str

    def __str__(self) -> str:
        return f"{self.status:<4}  {self.subject}: {' '.join(self.text.split())}"


class Check:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self.findings: list[Finding] = []

    def say(self, text: str, status: Status = "ok") -> None:
        self.findings.append(Finding(status, self._subject, text))


@contextmanager
def checking(subject: str) -> Iterator[Check]:
    """Whatever goes wrong inside is one more finding, so that the other checks still run."""
    check = Check(subject)
    try:
        yield check
    except EtudeError as error:
        check.say(str(error), "FAIL")
    except Exception as error:
        check.say(f"the check itself failed with {type(error).__name__}: {error}", "FAIL")
