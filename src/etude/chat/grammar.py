"""The grammars that hold a reply to its schema and its tools. llguidance compiles and runs them."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from etude.chat.parser import END_THINK, THINK, ReplyParser
from etude.chat.schemas import enforceable
from etude.chat.template import ChatTemplate, RenderError
from etude.schema.errors import Mismatch
from etude.schema.records import Json, Sample
from etude.schema.text import json_text
from etude.schema.tool_formats import ToolFormat

_CACHED = 256
_LIMITS = LLParserLimits(verbose_errors=False)
# One spelling, which is that of chat templates. Given a choice, a small model pads without end.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}
_ANY_TEXT = "/(?s:.*)/"
# The keyword that each of llguidance's complaints is about, where it names none.
_KEYWORDS = {
    "integer range|float range": "`minimum` or `maximum`",
    "Unknown format": "`format`",
    "regex": "`pattern`",
    "Invalid type": "`type`",
    "Resource|Pointer|Anchor|circular": "`$ref`",
}


class GrammarError(RenderError):
    """A schema that cannot be enforced."""

    def __init__(self, problem: str, param: str = "response_format") -> None:
        said = re.split(r"\n +\d+ \|", problem.rpartition("compile JSON schema: ")[2])[0]
        about = next((name for words, name in _KEYWORDS.items() if re.search(words, said)), None)
        what = f"the schema's {about}" if about else "the schema"
        message = f"{param}: {what} cannot be enforced: {' '.join(said.split()):.600}"
        super().__init__(message, param)


class GrammarMatcher:
    """A grammar's state in one reply."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._look_ahead()

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._look_ahead()

    def allows(self, token: int) -> bool:
        return token < 8 * len(self.mask) and bool(self.mask[token // 8] >> token % 8 & 1)

    def _look_ahead(self) -> None:
        self.mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error())
        bits = int.from_bytes(self.mask, "little")
        self.forced = bits.bit_length() - 1 if bits.bit_count() == 1 else None


class GrammarCompiler:
    """Writes and compiles one tokenizer's grammars, and keeps the latest."""

    def __init__(self, chat: ChatTemplate) -> None:
        self._chat = chat
        self._compiled = lru_cache(_CACHED)(self._compile)
        self._json_rule = lru_cache(_CACHED)(self._write_json_rule)

    def write(self, reading: ReplyParser) -> str:
        """The grammar of the replies that a query allows, in the form that `reading` parses."""
        query, form = reading.query, reading.tool_format
        tools = query.callable_tools
        rules: dict[str, str] = {}
        answers = []
        if tools:
            places = {tool["function"]["name"]: at for at, tool in enumerate(query.tools)}
            rules["use"] = " | ".join(self._use(form, t, places[name]) for name, t in tools.items())
            rules["call"] = f'"\\n" use "\\n" {self._tag(form.closer)}' if form.opener else "use"
            again = f"({json_text(form.separator)} {self._tag(form.opener)} call)*"
            is_one = query.tool_name or not query.parallel_tool_calls
            rules["calls"] = "call" if is_one else f"call {again}"
        is_free = query.tool_choice != "required" and query.reply_schema is None
        if is_free and form.opener:
            rules |= self._text_until("preamble", form.opener)
            rules["TEXT"], answers = _without(form.opener), ["TEXT", "preamble calls"]
        elif is_free:
            answers = [r"/\s*([^\s{](?s:.*))?/", "calls"]
        else:
            if query.tool_choice != "required":
                answers.append(self._json_rule(json.dumps(query.reply_schema), "response_format"))
            answers += [f"{self._tag(form.opener)} calls"] if tools else []
        rules["answer"] = " | ".join(answers)
        start = f"answer {self._end(is_optional=is_free)}"
        if reading.opening or reading.may_reason:
            rules |= self._text_until("thought", END_THINK)
            rest = 'thought "\\n\\n"'
            start = (
                f"{rest} {start}" if reading.opening else f"({self._tag(THINK)} {rest})? {start}"
            )
        return _lark({"start": start, **rules})

    def matcher(self, grammar: str) -> GrammarMatcher:
        """The grammar's state before a reply's first token."""
        return GrammarMatcher(self._compiled(grammar).deep_copy())

    def forced_in(self, grammar: str, token_ids: list[int]) -> list[bool]:
        """Whether the grammar forces each of a reply's tokens. Empty if it rules one out."""
        matcher, forced = self.matcher(grammar), []
        for token in token_ids:
            if not matcher.allows(token):
                return []
            forced.append(matcher.forced is not None)
            matcher.consume(token)
        return forced

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        tokenizer = self._chat.tokenizer
        try:
            described = tokenizer.backend_tokenizer.to_str()
            return LLTokenizer(described, eos_token=tokenizer.eos_token_id)
        except (AttributeError, ValueError) as error:
            raise GrammarError(f"llguidance cannot read this model's tokenizer: {error}") from None

    def _compile(self, grammar: str, param: str = "response_format") -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise GrammarError(matcher.get_error(), param)
        return matcher

    def _use(self, form: ToolFormat, tool: Json, place: int) -> str:
        """The rule of one tool's call. Only a strict tool is refused for its schema."""
        none = {"type": "object", "additionalProperties": False}
        schema = json.dumps(_ANY_OBJECT | (tool.get("parameters") or none))
        arguments = self._json_rule(schema, f"tools.{place}.function", not tool.get("strict"))
        head = f'{{"name": {json_text(tool["name"])}, "{form.arguments_key}": '
        return f'{json_text(head)} {arguments} "}}"'

    def _write_json_rule(self, schema: str, param: str, is_lenient: bool = False) -> str:
        try:
            restated = enforceable(json.loads(schema))
        except (TypeError, AttributeError, KeyError):
            restated = json.loads(schema)  # it is no schema, and llguidance will say why
        options = _SPACING | {"lenient": is_lenient}
        rule = f"%json {json_text(restated | {'x-guidance': options})}"
        try:
            self._compile(_lark({"start": rule}), param)
        except GrammarError:
            if not is_lenient:
                raise
            return self._json_rule(json.dumps(_ANY_OBJECT), param)
        return rule

    def _special_id(self, tag: str) -> int | None:
        ids = self._chat.encode(tag)
        return ids[0] if len(ids) == 1 and self._tokenizer.is_special_token(ids[0]) else None

    def _tag(self, tag: str) -> str:
        """A tag's terminal. A token of its own never matches as text."""
        if (token := self._special_id(tag)) is not None:
            return f"<[{token}]>"
        return json_text(tag) if tag else ""

    def _text_until(self, name: str, tag: str) -> dict[str, str]:
        if self._special_id(tag) is None:
            return {f"{name}[lazy]": f"{_ANY_TEXT} {self._tag(tag)}"}
        return {name: f"{name.upper()} {self._tag(tag)}", name.upper(): _without(tag)}

    def _end(self, is_optional: bool) -> str:
        """The end of the turn, where that is not the tokenizer's end, which any grammar has."""
        if (token := self._chat.turn_end) in (None, self._tokenizer.eos_token):
            return ""
        return f"<[{token}]>" + "?" * is_optional


class SampleMasker:
    """Gives samples the masks that their tokens were drawn under, for a trainer to apply."""

    def __init__(self, model_folder: Path) -> None:
        self._folder = model_folder

    def __call__(self, samples: Sequence[Sample]) -> list[Sample]:
        distinct: dict[bytes, bytes] = {}  # inside a string, most are the same
        return [self._masked(sample, distinct) if sample.controls else sample for sample in samples]

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(ChatTemplate(self._folder))

    def _masked(self, sample: Sample, distinct: dict[bytes, bytes]) -> Sample:
        masks: list[bytes | None] = [None] * len(sample.input_ids)
        for reply in (reply for reply in sample.controls if "grammar" in reply):
            matcher = self._grammars.matcher(reply["grammar"])
            for at in range(reply["start"], reply["end"]):
                if not matcher.allows(token := sample.input_ids[at]):
                    raise Mismatch(
                        f"the sample {sample.sample_id} has a token that its grammar rules out. "
                        "The sampler probably has another tokenizer, or ignores grammars."
                    )
                if sample.loss_mask[at]:
                    masks[at] = distinct.setdefault(matcher.mask, matcher.mask)
                matcher.consume(token)
        return replace(sample, masks=masks)


def _without(tag: str) -> str:
    """Any text in which the model does not spell the tag out."""
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} {json_text(tag)} {_ANY_TEXT})"


def _lark(rules: dict[str, str]) -> str:
    return "".join(f"{name}: {rule}\n" for name, rule in rules.items())
