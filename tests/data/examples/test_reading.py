"""Files of conversations and preferences, in the forms that people have them."""

import json
from dataclasses import replace

import pytest

from etude.agents.chat import resemblance
from etude.algorithms.sft import Sft, SftSettings
from etude.collection.sources.file import FileSource
from etude.config.settings import DataSettings
from etude.data.examples.reading import to_example
from etude.data.rows import Row
from etude.schema.errors import Malformed, Unsupported

ASK, YES, NO = (
    {"role": r, "content": c} for r, c in [("user", "q"), ("assistant", "y"), ("assistant", "n")]
)


def read(**values):
    return to_example(Row("file, line 3", values))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"prompt": [ASK], "chosen": YES, "rejected": "n", "tools": None},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "q", "chosen": json.dumps([YES]), "rejected": json.dumps([NO], sort_keys=True)},
        {"prompt": "q", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]},
    ],
)
def test_every_form_of_a_pair_is_the_same_pair(row):
    pair = read(prompt="q", chosen="y", rejected="n")
    assert read(**row) == pair
    assert (pair.question.messages, pair.chosen[0].reply, pair.rejected[0].reply) == (
        [ASK],
        YES,
        NO,
    )


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": "y"},
        {"Prompt": "q", "COMPLETION": "y"},
        {"messages": json.dumps([ASK, YES])},
        {"messages": [ASK | {"tool_calls": None}, YES | {"weight": 1}, ASK]},
        {"messages": [ASK, {"role": "assistant", "content": [{"type": "text", "text": "y"}]}]},
    ],
)
def test_every_form_of_a_conversation_is_the_same_conversation(row):
    assert read(**row) == read(messages=[ASK, YES])


def test_replies_in_a_prompt_or_with_no_weight_are_only_context():
    for example in (
        read(messages=[ASK, NO | {"weight": 0}, ASK, YES]),
        read(prompt=[ASK, NO, ASK], chosen="y", rejected="n"),
    ):
        assert [(turn.messages, turn.reply) for turn in example.chosen] == [([ASK, NO, ASK], YES)]


def test_a_system_message_alone_is_a_prompt_and_a_greeting_is_no_reply():
    rule = {"role": "system", "content": "Say y."}
    assert read(messages=[rule, YES]).question.reply == YES
    assert [turn.reply for turn in read(messages=[rule, NO, ASK, YES]).chosen] == [YES]
    assert read(prompt=[rule], chosen=[ASK, YES], rejected=[ASK, NO]).question.messages == [
        rule,
        ASK,
    ]


def test_a_calls_arguments_may_be_an_object():
    def calling(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return read(messages=[ASK, {"role": "assistant", "tool_calls": [call]}])

    assert calling({"é": 1}) == calling('{"é": 1}')


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"dialogue": [ASK, YES]}, "dialogue"),
        ({"messages": "hello"}, "`messages`.*list"),
        ({"messages": [ASK]}, "`messages`.*assistant"),
        ({"messages": ["hi"]}, "message 1 .*`messages`.*object"),
        ({"messages": [ASK, YES | {"role": "critic"}]}, "message 2 .*`messages`.*role.*critic"),
        ({"messages": [ASK, YES | {"weight": 0.5}]}, r"`weight`.*0\.5.*0.*1"),
        ({"messages": [ASK, YES | {"tool_calls": 3}]}, "message 2 .*`messages`.*tool_calls"),
        ({"messages": [ASK, YES], "tools": [{}]}, "`tools`.*name"),
        ({"prompt": "q", "chosen": "y"}, "`rejected`.*text"),
        ({"prompt": "q", "chosen": " ", "rejected": "n"}, "`chosen`.*empty"),
        ({"chosen": "y", "rejected": "n"}, "`prompt`"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(row, named):
    with pytest.raises(Malformed, match=f"file, line 3: .*{named}"):
        read(**row)


def test_resemblance_is_not_earned_by_silence_echoes_or_padding():
    task = {"prompt": "What is the capital of France?", "completion": "It is Paris."}
    replies = ["It is Paris.", "", task["prompt"], "It is Paris. Rome. Bern. Oslo. Riga."]
    exact, empty, echo, padded = (resemblance(task, reply)["reward"] for reply in replies)
    assert (exact, empty, echo, padded) == pytest.approx((1, 0, 2 / 11, 0.5))
    pair = {"prompt": "q", "chosen": "巴黎", "rejected": "no"}
    assert [resemblance(pair, reply)["reward"] for reply in ("巴黎", "", "no")] == [1, 0.5, 0]


@pytest.mark.parametrize("name", ["label", "kto_tag", "Desirable"])
@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0), ("TRUE", "FALSE")])
def test_a_label_says_whether_a_reply_is_good(name, good, bad):
    for row in ({"prompt": "q", "completion": "y"}, {"prompt": [ASK], "completion": [YES]}):
        assert read(**row | {name: good}) == read(**row)
        assert read(**row | {name: bad}) == replace(read(**row), is_good=False)


def test_a_bad_label_blames_only_the_answer_to_the_last_question():
    example = read(messages=[ASK, YES, ASK, NO], kto_tag=False)
    assert [turn.reply for turn in example.chosen] == [NO]


def test_resembling_a_bad_reply_earns_nothing():
    task = {"prompt": "q", "completion": "It is Rome.", "label": False}
    assert [resemblance(task, reply)["reward"] for reply in ("It is Rome.", "Paris")] == [0, 0.5]


def test_only_an_algorithm_that_can_avoid_a_reply_takes_a_bad_one(tmp_path, monkeypatch):
    row = {"prompt": "q", "completion": "y", "label": False}
    (tmp_path / "kto.jsonl").write_text(json.dumps(row))
    source = FileSource(Sft(SftSettings(name="sft", file="kto.jsonl"), tmp_path))
    with pytest.raises(Unsupported, match=r"line 1: `label`.*preset: feedback, file: kto\.jsonl"):
        source._rows(DataSettings())
    monkeypatch.setattr(Sft, "takes_bad_examples", True)
    assert [each.values for each in source._rows(DataSettings())] == [row]
