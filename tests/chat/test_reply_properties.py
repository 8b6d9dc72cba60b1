import asyncio
import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from etude.config.settings import ModelSettings
from etude.engines.token_model import TokenModel
from etude.schema.messages import Message
from etude.schema.queries import Query
from etude.schema.sampling import Decoding
from etude.schema.tool_formats import TOOL_FORMATS
from tests.support.chat_templates import chat_template
from tests.support.scripted import ScriptedSampler

FORMATS = st.sampled_from([*TOOL_FORMATS.values()])
SCRAPS = ["<tool_call>", "</tool_call>", '{"name":', '"f"', ',"arguments":', *'{}[]";\\\n 1', "NaN"]
TEXTS = st.lists(st.sampled_from([*SCRAPS, "é", "\\ud800"]), max_size=12).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)
USES = st.lists(
    st.tuples(TEXTS, st.dictionaries(TEXTS, VALUES, max_size=3)), min_size=1, max_size=3
)
# Most of these characters take several tokens.
LETTERS = "ab \n🦉質é"


@given(FORMATS, USES)
def test_calls_are_read_as_they_were_written(form, uses):
    assert form.read(form.write(uses)) == ("", uses)


@given(FORMATS, USES, TEXTS, st.integers(0, 200), st.integers(0, 5))
def test_a_damaged_call_is_refused_or_can_be_sent_on(form, uses, damage, at, cut):
    text = form.write(uses)
    with suppress(ValueError):
        _, found = form.read(text[:at] + damage + text[at + cut :])
        assert all(isinstance(name, str) and isinstance(given, dict) for name, given in found)
        assert json.loads(json.dumps(found, ensure_ascii=False).encode(errors="replace")) == [
            [*use] for use in found
        ]


@given(
    st.sampled_from(["smollm2", "sentencepiece"]),
    st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=8),
    st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=2),
)
def test_a_stream_of_any_tokens_adds_up_to_the_reply_and_ends_at_its_stop(template, pieces, stop):
    chat, pieces = chat_template(template), ["x", *pieces]
    ids = [token for piece in pieces for token in chat.encode(piece)]
    sampler = ScriptedSampler(chat, [pieces])
    model = TokenModel(ModelSettings(path="m"), "w", chat, sampler, Decoding(1.0, 1.0, 256))

    async def ask():
        answer = model.begin(Query([Message.of("user", "Hi")], stop=stop), 0, None)
        reply, tokens, streamed = await answer.reply, answer._tokens[:], []
        for count in range(len(tokens) + 1):
            answer._tokens[:] = tokens[:count]
            streamed.append(answer.so_far().content)
        return reply, streamed

    reply, streamed = asyncio.run(ask())
    texts = (chat.decode(ids[:count]) for count in range(len(ids) + 1))
    stopped = next((text for text in texts if any(marker in text for marker in stop)), None)
    if stopped is None:
        assert reply.message.content == "".join(pieces)
    else:
        assert chat.decode(reply.completion_ids) == stopped
        assert reply.message.content == min((stopped.partition(m)[0] for m in stop), key=len)
    assert all(reply.message.content.startswith(text) for text in streamed)
