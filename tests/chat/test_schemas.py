"""Whatever the schema, a finished reply validates, and the trainer scores it as it was sampled."""

import datetime
import decimal
import enum
import json
import uuid
from itertools import compress
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from pydantic import BaseModel, Field

from etude.chat.schemas import choices
from etude.utils.http import ApiError
from tests.engines.test_logit_controls import trainer_of
from tests.support.constrained import ask, calls_of, opened, samples_of, with_schema
from tests.support.reference import recorded_logprobs, stock_model

# What zod's `toJSONSchema` wrote for each kind of field.
ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())
DECIMAL_OF_PYDANTIC_2_12 = {
    "anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]
}
NAMES = st.text('abé名ъ ب"\\\n🦉<|>', max_size=4) | st.sampled_from(["title", "type", "enum"])
VALUES = st.none() | st.booleans() | st.integers(-99, 99) | NAMES


@st.composite
def numbers(draw):
    low, span = draw(st.integers(-1000, 1000)), draw(st.integers(4, 500))
    kind = draw(st.sampled_from(["integer", "number"]))
    if kind == "number":
        low /= draw(st.sampled_from([1, 8, 100]))
    below = draw(st.sampled_from(["minimum", "exclusiveMinimum"]))
    above = draw(st.sampled_from(["maximum", "exclusiveMaximum"]))
    step = draw(st.sampled_from([{}, {"multipleOf": 3}])) if kind == "integer" else {}
    return {"type": kind, below: low, above: low + span} | step


def arrays(items):
    sizes = {"minItems": st.integers(0, 2), "maxItems": st.integers(2, 3)}
    return st.fixed_dictionaries({"type": st.just("array"), "items": items}, optional=sizes)


@st.composite
def objects(draw, values):
    properties = draw(st.dictionaries(NAMES, values, min_size=1, max_size=3))
    required = [name for name in properties if draw(st.booleans())]
    closed = draw(st.sampled_from([{}, {"additionalProperties": False}]))
    return {"type": "object", "properties": properties, "required": required} | closed


LEAVES = st.one_of(
    numbers(),
    st.builds(lambda values: {"enum": values}, st.lists(VALUES, min_size=1, max_size=4)),
    st.builds(lambda n: {"type": "string", "minLength": n, "maxLength": n + 2}, st.integers(0, 3)),
    st.sampled_from(["date", "uuid", "ipv4"]).map(lambda f: {"type": "string", "format": f}),
    st.sampled_from(
        [
            {"type": ["boolean", "null"]},
            {"type": "string", "pattern": "^[a-cж]{2}-\\d$"},
            {"$ref": "#/$defs/Colour"},
            {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        ]
    ),
)
INNER = st.recursive(
    LEAVES,
    lambda inner: (
        arrays(inner)
        | objects(inner)
        | st.lists(inner, min_size=2, max_size=3).map(lambda branches: {"anyOf": branches})
    ),
    max_leaves=5,
)
SCHEMAS = objects(INNER).map(lambda root: root | {"$defs": {"Colour": {"enum": ["红", "blå"]}}})


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoint")


@pytest.fixture(scope="module")
def trainer(byte_model, checkpoint):
    return trainer_of(byte_model(), checkpoint)


@pytest.fixture(scope="module")
def model(byte_model, checkpoint, trainer):
    with opened(byte_model(), checkpoint, max_tokens=160) as opened_model:
        yield opened_model


@pytest.fixture(scope="module")
def plain(byte_model, checkpoint, trainer):
    return stock_model(byte_model(), checkpoint).requires_grad_(False)


def replies_to(model, schema, count):
    # A random model would seldom close a string or a list by itself.
    closers = {str(model.chat.encode(text)[0]): 4 for text in '"]},@'}
    return ask(model, [with_schema(schema) | {"logit_bias": closers}] * count)


def finished(replies):
    return [reply.message.content for reply in replies if reply.finish_reason == "stop"]


def some_finished(model, schema):
    texts = finished(replies_to(model, schema, 8))
    assert texts
    return texts


def assert_valid(texts, schema):
    kind = validator_for(schema, Draft202012Validator)
    for text in texts:
        kind(schema, format_checker=kind.FORMAT_CHECKER).validate(json.loads(text))


def test_generated_schemas_are_met_and_scored_alike(model, trainer, plain):
    ended = []

    @given(SCHEMAS)
    def check(schema):
        replies = replies_to(model, schema, 3)
        ended.extend(reply.finish_reason == "stop" for reply in replies)
        assert_valid(finished(replies), schema)
        calls = [call for call in calls_of(replies) if any(call.chosen)]
        scores = trainer.compute_logprobs(samples_of(calls))["logprobs"] if calls else []
        for call, score in zip(calls, scores, strict=True):
            expected = recorded_logprobs(plain, model.chat.tokenizer, call)[0].tolist()
            assert call.logprobs == pytest.approx(expected, abs=1e-4)
            assert score == pytest.approx([*compress(expected, call.chosen)], abs=1e-4)
            assert score == pytest.approx([*compress(call.logprobs, call.chosen)], abs=1e-4)

    check()
    assert sum(ended) > 0.8 * len(ended)


@pytest.mark.parametrize("name", ZOD)
def test_zods_schemas_are_met(model, name):
    assert_valid(some_finished(model, ZOD[name]), ZOD[name])


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool = True


class Size(enum.Enum):
    SMALL, LARGE = "pequeño", "大"


class Tree(BaseModel, extra="forbid"):
    children: list["Tree"] = Field(max_length=1)
    size: Size | None = None


@pytest.mark.parametrize(
    "kind",
    [
        Tree,
        Annotated[Cat | Dog, Field(discriminator="kind")],
        dict[Size, bool],
        dict[Literal["a", "b"], bool],
        tuple[bool, Size],
        Annotated[float, Field(gt=0, le=1)],
        Annotated[int, Field(ge=-(2**63), lt=2**63)],
        Annotated[float, Field(le=1e30)],
        pydantic.Base64Bytes,
        Annotated[decimal.Decimal, pydantic.WithJsonSchema(DECIMAL_OF_PYDANTIC_2_12)],
        *(datetime.date, datetime.datetime, datetime.time),
        *(uuid.UUID, pydantic.UUID4, pydantic.IPvAnyAddress, pydantic.SecretStr, Path, bytes),
    ],
    ids=lambda kind: f"{kind!s:.50}",
)
def test_pydantic_parses_the_replies_to_its_schemas(model, kind):
    reply = pydantic.create_model("Reply", value=(kind, ...))
    for text in some_finished(model, reply.model_json_schema()):
        reply.model_validate_json(text)


def test_parts_of_one_object_do_not_shut_each_other_out(model):
    parts = [{"properties": {name: {"const": 1}}, "required": [name]} for name in "ab"]
    schema = {"type": "object", "allOf": parts}
    assert_valid(some_finished(model, schema), schema)


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("uniqueItems", {"uniqueItems": True, "x-guidance": {"lenient": True}}),
        ("not", {"not": {"type": "string"}}),
        ("if", {"if": {"type": "string"}, "then": {"maxLength": 1}}),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        ("propertyNames", {"propertyNames": {"maxLength": 2}}),
        ("pattern", {"type": "string", "pattern": "^(?=a)b"}),
        ("format", {"type": "string", "format": "jwt"}),
        ("format", {"type": "string", "format": "regex"}),
        ("$ref", {"$ref": "#/$defs/missing"}),
        ("$ref", {"$ref": "http://127.0.0.1:1/schema"}),
        ("type", {"type": "thing"}),
        ("minimum", {"type": "integer", "minimum": 3, "maximum": 1}),
        ("required", {"properties": {"a": {}}, "required": 5}),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_its_keyword(model, keyword, schema):
    with pytest.raises(ApiError) as refused:
        ask(model, [with_schema(schema)])
    assert (refused.value.status, refused.value.body["error"]["param"]) == (400, "response_format")
    assert keyword in str(refused.value).removeprefix("response_format")


def test_only_a_schema_that_lists_a_few_values_has_choices():
    class Ticket(BaseModel):
        size: Size | None
        urgent: bool

    sizes = ["pequeño", "大", None]
    assert choices(Ticket.model_json_schema()) == [
        {"size": size, "urgent": urgent} for size in sizes for urgent in (True, False)
    ]
    many = pydantic.create_model("Many", **{f"flag{n}": (bool, ...) for n in range(9)})
    others = [kind.model_json_schema() for kind in (Tree, Dog, many)]
    assert not any(map(choices, [*others, {"enum": ["a", 1], "type": "string"}, {"$ref": "#"}]))
