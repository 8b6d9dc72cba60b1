from hypothesis import given
from hypothesis import strategies as st
from wcwidth import wcswidth

from etude.utils.columns import table, wrap


def test_a_table_lines_up_and_its_text_stays_text_in_any_window(monkeypatch):
    for name, value in {"COLUMNS": "10", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    rows = [("slice", "tasks"), ("[bold]:smile:\x1b[2J", "7"), ("日本語", "120")]
    assert table(rows).split("\n") == [
        "               slice  tasks",
        "[bold]:smile:\\x1b[2J      7",
        "              日本語    120",
    ]


@given(
    st.lists(st.sampled_from([*"ab \t\n語🙂", "e\u0301", "❤\ufe0f", "[b]"]), max_size=60),
    st.integers(2, 12),
)
def test_wrapped_lines_fit_and_lose_nothing(pieces, width):
    lines = wrap(text := "".join(pieces), width)
    assert all(0 <= wcswidth(line) <= width for line in lines)
    assert "".join("".join(lines).split()) == "".join(text.split())
