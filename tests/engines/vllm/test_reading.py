import json
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from etude.chat.grammar import GrammarCompiler
from etude.chat.template import ChatTemplate
from etude.engines.vllm.completions import BadStream, StreamParser, request_body
from etude.schema.sampling import Decoding, LogitControls


@given(st.lists(st.text(), min_size=1), st.lists(st.integers(0, 999)))
@example(["\u2028", "\x85", "é"], list(range(999)))
def test_a_stream_gives_its_tokens_whatever_their_text_and_wherever_it_is_cut(texts, cuts):
    events = [
        {"choices": [{"text": text, "token_ids": [at], "logprobs": {"token_logprobs": [-at]}}]}
        for at, text in enumerate(texts)
    ]
    stream = "".join(f"data: {json.dumps(e, ensure_ascii=False)}\n\n" for e in events).encode()
    reading = StreamParser(Decoding(1, 1, len(texts)), ())
    for start, end in pairwise([0, *sorted(cuts), None]):
        reading.feed(stream[start:end])
    assert reading.completion.token_ids == list(range(len(texts)))
    assert reading.completion.logprobs == [-at for at in range(len(texts))]


def test_a_stream_is_followed_through_its_grammar(byte_model):
    chat, grammar = ChatTemplate(byte_model()), 'start: "x" ("y" | "z")'

    def heard(text):
        matcher, tokens = GrammarCompiler(chat).matcher(grammar), []
        decoding = Decoding(1, 1, 9, controls=LogitControls(grammar, top_k=2), matcher=matcher)
        body = request_body("m", [1], decoding, ())
        assert (body["structured_outputs"], body["top_k"]) == ({"grammar": grammar}, 2)
        choice = {"token_ids": chat.encode(text), "logprobs": {"token_logprobs": [-1e-7, -0.5]}}
        event = f"data: {json.dumps({'choices': [choice]})}\n"
        StreamParser(decoding, (), tokens.append).feed(event.encode())
        return [(token.is_forced, token.logprob) for token in tokens]

    assert heard("xy") == [(True, 0.0), (False, -0.5)]
    with pytest.raises(BadStream):
        heard("xw")
