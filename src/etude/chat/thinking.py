"""Replies that reach their token limit while the model is still thinking, and so say nothing."""

import json
from collections.abc import Iterable
from pathlib import Path

from etude.chat.parser import END_THINK, THINK
from etude.schema.layout import CALLS_FILE
from etude.schema.records import Call, Json
from etude.schema.tables import iter_rows

ADVICE = (
    "Raise collect.max_tokens and evaluate.max_tokens, or the agent's own limit if it has one, "
    "within model.max_model_len. Or set model.enable_thinking to false."
)
_COLUMNS = ("auxiliary", "finish_reason", "response", "completion_tokens", "completion_ids")


def is_cut_off_thinking(call: Call) -> bool:
    return call.finish_reason == "length" and _is_only_thought(call.response, vars(call))


def share_cut_off(folders: Iterable[Path]) -> float:
    """The share of the policy's replies in these folders that were cut off while thinking."""
    rows = (row for folder in folders for row in iter_rows(folder / CALLS_FILE, *_COLUMNS))
    are_cut = [
        row["finish_reason"] == "length" and _is_only_thought(json.loads(row["response"]), row)
        for row in rows
        if not row["auxiliary"]
    ]
    return sum(are_cut) / max(len(are_cut), 1)


def _is_only_thought(response: Json, call: Json) -> bool:
    if response.get("tool_calls"):
        return False
    content = str(response.get("content") or "")
    if content.strip():
        # A server that parses no reasoning leaves it in the text.
        return content.lstrip().startswith(THINK) and END_THINK not in content
    # A hosted model may keep its reasoning to itself, and only count the tokens.
    is_hidden = call["completion_tokens"] > 1 and not (call["completion_ids"] or content)
    return bool(response.get("reasoning_content")) or is_hidden
