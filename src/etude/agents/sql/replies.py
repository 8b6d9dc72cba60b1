"""Reads a query or a verdict from a reply. A reply with several has settled on none."""

import re

_LANGUAGE = re.compile(r"\A(?:sqlite3?|sql)\b", re.IGNORECASE)
_BARE_QUERY = re.compile(r"\s*(?:select|with)\b", re.IGNORECASE)
_VERDICT = re.compile(r"verdict\W{0,8}(correct|wrong|incorrect)\b", re.IGNORECASE)


def read_query(reply: str) -> str | None:
    """The reply's one code block, or all of a reply that starts as a query does."""
    match reply.split("```"):
        case [_, block, _]:
            return _LANGUAGE.sub("", block).strip() or None
        case [whole] if _BARE_QUERY.match(whole):
            return whole.strip()
    return None


def read_verdict(reply: str) -> bool | None:
    """Whether the checker accepts the query."""
    verdicts = _VERDICT.findall(reply)
    return verdicts[0].lower() == "correct" if len(verdicts) == 1 else None
