"""Tells the columns that only describe an example from those that its conversation would lack."""

import re
from functools import partial
from typing import Any

from etude.data.examples.fields import is_bookkeeping, parsed, snake_case, texts_in
from etude.schema.records import Json

REASONING = ("reasoning_content", "reasoning", "thinking", "thought")
WEIGHTS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")

_ASKED = (
    "system|sys|developer|preamble|persona|prompt|instruction|input|question|query|context|"
    "document|passage|background|choice|option"
)
_SAID = (
    "message|conversation|history|content|completion|response|output|chosen|rejected|"
    "reasoning|thinking|thought|cot|tool|function|observation|refusal|prefix|suffix"
)
_OF_PROMPT = re.compile(rf"(^|_)({_ASKED})s?(_|$)")
_PART = re.compile(rf"({_ASKED}|{_SAID})s?")
# A name's last word says what it is: `user_prompt` and `option_a` are parts, `prompt_key` is not.
_KIND_OF_PART = re.compile(rf"(^|_){_PART.pattern}(_(text|calls?|results?|effort|[a-z]|\d+))?$")
_ABOUT_PART = re.compile(rf"(^|_){_PART.pattern}_")
# Bookkeeping as a column, though not in a message, where `name` and `label` mean more.
_ABOUT_ROW = re.compile(
    r"(^|_)(name|label|intent|status|by|modified|reason|remark|annotation|citation)s?$|"
    r"^(description|scenario)$"
)
_MEDIA = re.compile(r"(^|_)(image|img|audio|video|attachment)s?(_url|_path|_file)?s?$")
_MASKS = re.compile(r"(^|_)(masks?|labels|input_ids|weights)$")
_ROW_WEIGHTS = (*WEIGHTS, "sample_weight", "loss_weight", "loss_scale")
_NEUTRAL: Json = {"tool_choice": "auto", "function_call": "auto", "response_format": "text"}
_LABELS = ("label", "kto_tag", "desirable")
_BAD = ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "rejected", "undesirable")
_texts = partial(texts_in, skipped=("role", "from", "type", "id", "tool_call_id"))
# From here on a text is a sentence and no label. Scripts without spaces are counted by character.
_SENTENCE = re.compile(r"(\S+\s+){3}\S|\S\s+\S+[.?!]|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{10}")


def bad_label(columns: Json, reply: str) -> str | None:
    """The column that marks a reply as one to avoid. A label that it repeats is only its class."""
    for name, value in columns.items():
        label = str(value).strip().lower()
        if snake_case(name) in _LABELS and label in _BAD and label != reply.strip().lower():
            return name
    return None


def lost(columns: Json, asked: object, whole: object) -> list[str]:
    """Those of the unread `columns` that matter, given the prompt and the whole example."""
    asked_text, whole_text = (_squeezed(" ".join(_texts(each))) for each in (asked, whole))
    # Many data sets also have the whole example as one text, in some model's template.
    text = _squeezed(str(columns.get("text")))
    is_rendered = all(_squeezed(each) in text for each in _texts(whole))
    rest = [name for name in columns if not (name == "text" and is_rendered)]
    return [n for n in rest if _is_lost(snake_case(n), parsed(columns[n]), asked_text, whole_text)]


def _is_lost(name: str, value: Any, asked: str, whole: str) -> bool:
    if value in (None, [], {}, _NEUTRAL.get(name)) or name.startswith("meta_"):
        return False
    if name in _ROW_WEIGHTS:
        return str(value).lower() not in ("1", "1.0", "true")
    if _MASKS.search(name) and isinstance(value, list) and not any(_texts(value)):
        return True
    if _MEDIA.search(name) and any(_texts(value)):
        return True
    if is_bookkeeping(name) or _ABOUT_ROW.search(name) or name == "parallel_tool_calls":
        return False
    # A copy of what the conversation has, as `data.fields` leaves behind, loses nothing.
    told = asked if _OF_PROMPT.search(name) else whole
    unsaid = [text for text in _texts(value) if _squeezed(text) not in told]
    if name == "response_format":
        return bool(value != {"type": "text"})
    if _OF_PROMPT.fullmatch(name) and isinstance(value, int | float):
        return str(value) not in told
    if _PART.fullmatch(name):
        return bool(unsaid)
    if _KIND_OF_PART.search(name):
        return any(not _is_scalar(text) for text in unsaid)
    if _ABOUT_PART.search(name) and any(text.split()[1:] for text in unsaid):
        return True
    return any(_SENTENCE.search(text[:1000]) for text in unsaid)


def _is_scalar(text: str) -> bool:
    """Whether it is a count or a flag, as a CSV file holds one."""
    return bool(re.fullmatch(r"[-+]?[\d.]+|true|false", text.strip().lower()))


def _squeezed(text: str) -> str:
    return "".join(text.split())
