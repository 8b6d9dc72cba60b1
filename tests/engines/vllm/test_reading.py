import json
from itertools import pairwise

from hypothesis import example, given
from hypothesis import strategies as st

from etude.engines.vllm.completions import StreamParser
from etude.schema.sampling import Decoding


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
