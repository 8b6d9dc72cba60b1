"""The rule for an agent's exception: it is the policy's failure only if its own reply caused it.

The evidence is read where the agent ran (evidence.py), and weighed here against the calls that the
gateway recorded. In doubt it is an error, which is retried and never scored.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from etude.schema.records import Call, Status
from etude.schema.transcripts import Transcript
from etude.store.types import Outcome

# Classes as `package.Name`. A command's have no package, and Node's AI SDK starts its with AI_.
_FAULT = re.compile(
    r"builtins\.(OSError|MemoryError)|(httpx2?|httpcore2?|aiohttp|urllib3)\..*|dspy\.LMError"
    r"|(openai|anthropic)\.APIError|pydantic_ai\.ModelAPIError|agents\.\w*TimeoutError"
    r"|langchain_core\.Model(?!Refusal)\w+Error|[^.]*(Connection|Timeout|APICall|HTTP)\w*Error"
)
# LiteLLM derives this one from openai's APIError.
_NO_FAULT = "litellm.JSONSchemaValidationError"
_CUT_OFF = {
    *("openai.LengthFinishReasonError", "instructor.IncompleteOutputException"),
    "pydantic_ai.OutputTokenLimitExceeded",
}
_OUT_OF_TURNS = {
    *("agents.MaxTurnsExceeded", "langgraph.GraphRecursionError", "pydantic_ai.UsageLimitExceeded"),
    *("langchain.ModelCallLimitExceededError", "langchain.ToolCallLimitExceededError"),
}
_BAD_REPLY = {
    *("agents.ModelBehaviorError", "agents.ModelRefusalError", "langchain_core.ModelRefusalError"),
    *("langchain_core.OutputParserException", "langchain.StructuredOutputError"),
    *("langgraph.ToolInvocationError", "pydantic_ai.UnexpectedModelBehavior"),
    *("pydantic_ai.OutputRetriesExceeded", "pydantic_ai.ToolRetriesExceeded"),
    *("instructor.ResponseParsingError", "dspy.AdapterParseError", _NO_FAULT),
    *("ai.AI_NoObjectGeneratedError", "ai.AI_NoSuchToolError", "ai.AI_InvalidToolInputError"),
    "ai.AI_ToolChoiceViolationError",
}
_SHORTEST_PART = 12  # a shorter value in a variable may be in a reply by chance


@dataclass
class Evidence:
    """What an exception and its causes show. All values are JSON's."""

    kinds: set[str] = field(default_factory=set)
    has_fault: bool = False  # of a connection, a server or the system
    rejected: list[object] = field(default_factory=list)  # what it says that it could not take
    operands: list[object] = field(default_factory=list)  # of the expression that failed
    is_about_last_reply: bool = False  # whatever that said
    expected: list[str] = field(default_factory=list)  # keys that the model must have been told of
    # A command's errors do not always show the text: that it was no JSON, or of the wrong form.
    json_error: str | None = None
    is_about_final_json: bool = False


@dataclass(frozen=True)
class Raised(Outcome):
    """The outcome of an agent that raised, until it is known who is to blame."""

    evidence: tuple[Evidence, ...] = ()  # of each exception in a group


def is_fault(kinds: set[str]) -> bool:
    """Whether an exception of these classes says that the infrastructure failed."""
    return _NO_FAULT not in kinds and any(map(_FAULT.fullmatch, kinds))


def classify(raised: Raised, transcript: Transcript) -> Outcome:
    verdicts = [_weigh(evidence, transcript) for evidence in raised.evidence]
    is_policys, why = min(verdicts, key=lambda verdict: verdict[0])
    if is_policys:
        return Outcome(Status.FAILED, error=f"{raised.error} [policy failure: {why}]")
    return Outcome(Status.ERRORED, error=f"{raised.error} [not scored: {why}]")


def _weigh(evidence: Evidence, transcript: Transcript) -> tuple[bool, str]:
    """Whether the policy is to blame, and why or why not."""
    calls = [call for call in transcript.calls if not call.auxiliary]

    def is_any(known: set[str]) -> bool:
        return not evidence.kinds.isdisjoint(known | {kind.partition(".")[2] for kind in known})

    if not calls:
        return False, "the policy had not answered"
    if evidence.has_fault:
        return False, "a connection, a server or the system failed"
    last = max(transcript.calls, key=lambda call: call.ended_at)
    if is_any(_OUT_OF_TURNS):
        return True, "it ran out of turns"
    if is_any(_CUT_OFF) and any(call.finish_reason == "length" for call in calls):
        return True, "its reply was cut off"
    if is_any(_BAD_REPLY) and not (last.auxiliary or evidence.rejected):
        return True, "the framework could not use its reply"
    told = json.dumps([[c.messages, c.tools, c.response_format] for c in calls], ensure_ascii=False)
    for key in evidence.expected:
        if not _has_words(told.casefold(), key.casefold()):
            return False, f"the policy was never told of '{key}'"
    replies = _Replies(calls, transcript)
    if evidence.rejected:
        is_about_reply = all(replies.have(value, 1) for value in evidence.rejected)
    else:
        is_about_reply = (
            any(replies.have(value, _SHORTEST_PART) for value in evidence.operands)
            or (evidence.is_about_last_reply and not last.auxiliary)
            or (not last.auxiliary and _fails_alike(evidence, last))
        )
    if is_about_reply:
        return True, "the agent could not use its reply"
    return False, "nothing shows that the policy's reply caused it"


class _Replies:
    """What the policy said in an attempt: its texts, its tools' names, and the JSON in them."""

    def __init__(self, calls: list[Call], transcript: Transcript) -> None:
        self._texts = [text for call in calls for text in _texts(call)]
        self._values = [value for text in self._texts for value in _nested(_json_in(text))]
        messages = [m for call in calls for m in call.messages if m["role"] == "tool"]
        messages += [call.response for call in transcript.calls if call.auxiliary]
        self._others = [*_nested(transcript.rollout.task), *(m.get("content") for m in messages)]

    def have(self, value: object, shortest: int) -> bool:
        if not isinstance(value, str):
            return value in self._values
        text, wholes = value.strip().casefold(), [text.strip().casefold() for text in self._texts]
        if text in wholes:
            return True
        # A reply may repeat what the task, a tool or another model got wrong.
        if not text or value in self._others:
            return False
        is_part = len(text) >= shortest and any(_has_words(whole, text) for whole in wholes)
        return is_part or value in self._values


def _texts(call: Call) -> Iterator[str]:
    functions = [each["function"] for each in call.response.get("tool_calls") or []]
    if (content := call.response.get("content")) or not functions:
        yield str(content or "")
    yield from (str(function[key]) for function in functions for key in ("name", "arguments"))


def _json_in(text: str) -> object:
    """The first object or list in a text, which may have words or a code fence around it."""
    with suppress(ValueError, RecursionError):
        start = re.search(r"[{\[]", text)
        return json.JSONDecoder().raw_decode(text, start.start() if start else 0)[0]
    return text


def _nested(value: object) -> Iterator[object]:
    waiting = [value]
    while waiting:
        yield (item := waiting.pop())
        waiting += item.values() if isinstance(item, dict) else item if type(item) is list else ()


def _has_words(text: str, part: str) -> bool:
    # JSON writes a line break as \n, which is no part of the next word.
    return bool(re.search(rf"(?:(?<![a-z0-9])|(?<=\\n)){re.escape(part)}(?![a-z0-9])", text))


def _fails_alike(evidence: Evidence, call: Call) -> bool:
    """Whether the reply would give that error. After a tool's call, the tool's answer may have."""
    if call.response.get("tool_calls"):
        return False
    try:
        json.loads(call.response.get("content") or "")
    except (ValueError, RecursionError) as error:
        return str(error) == evidence.json_error
    return evidence.is_about_final_json
