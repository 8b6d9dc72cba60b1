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
_LONGEST_COMMON = len("false")  # as JSON. So are null, [] and a small number in many replies


@dataclass
class Evidence:
    """What an exception and its causes show. All values are JSON's."""

    kinds: set[str] = field(default_factory=set)
    has_fault: bool = False  # of a connection, a server or the system
    rejected: list[object] = field(default_factory=list)  # what it says that it could not take
    fields: list[str] = field(default_factory=list)  # where it says that those were
    operands: list[object] = field(default_factory=list)  # of the expression that failed
    is_about_last_reply: bool = False  # whatever that said
    clauses: list["Evidence"] = field(default_factory=list)  # of a test with `and` or `or`
    missing: str | None = None  # a key, of JSON that is in no variable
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
    if _is_about_reply(evidence, replies, last):
        return True, "the agent could not use its reply"
    return False, "nothing shows that the policy's reply caused it"


def _is_about_reply(evidence: Evidence, replies: "_Replies", last: Call) -> bool:
    if rejected := evidence.rejected:
        is_telling = any(replies.single_out(value, evidence.fields) for value in rejected)
        return is_telling and all(replies.have(value, 1) for value in rejected)
    clauses = [_is_about_reply(clause, replies, last) for clause in evidence.clauses]
    return (
        any(replies.have(value, _SHORTEST_PART) for value in evidence.operands)
        or (bool(clauses) and all(clauses))
        or (not last.auxiliary and (evidence.is_about_last_reply or _fails_alike(evidence, last)))
    )


class _Replies:
    """What the policy said in an attempt: its texts, its tools' names, and the JSON in them."""

    def __init__(self, calls: list[Call], transcript: Transcript) -> None:
        self._texts = [text for call in calls for text in _texts(call)]
        self._parsed = [_json_in(text) for text in self._texts]
        self._values = [value for whole in self._parsed for value in _nested(whole)]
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

    def single_out(self, value: object, fields: list[str]) -> bool:
        """Whether a value is no chance match. A common one must be a whole reply, or its field."""
        if isinstance(value, str) or len(written := json.dumps(value)) > _LONGEST_COMMON:
            return True
        objects = (each for each in self._values if isinstance(each, dict))
        held = [each[name] for each in objects for name in fields if name in each]
        items = (item for each in held if isinstance(each, list) for item in each)
        return written in map(json.dumps, [*self._parsed, *held, *items])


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
    if evidence.missing and isinstance(reply := _json_in(next(_texts(call))), dict):
        return not any(evidence.missing in each for each in _nested(reply) if type(each) is dict)
    try:
        json.loads(call.response.get("content") or "")
    except (ValueError, RecursionError) as error:
        return str(error) == evidence.json_error
    return evidence.is_about_final_json
