import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.config.compose import compose
from etude.config.environment import load_env_file
from etude.config.layers import read_layer
from etude.config.overrides import read_overrides
from etude.schema.errors import Conflict, InputError, Malformed

VERSIONS = "versions: {v1: {from: v0}}\n"
LAUGHS = "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
SCRAPS = [*"a1:-[]{},#'\"\n\t ?|=~", ": ", "&a ", "*a", "<<", "${", "!!int ", "!!set ", "0x", "0b_"]


def settings_of(folder, text):
    (folder / "params.yaml").write_text(text + VERSIONS)
    return compose(folder).settings


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("3e-4", 0.0003),
        ("1E3", 1000.0),
        ("'3e-4'", "3e-4"),
        ("007", "007"),
        ("010", "010"),
        ("0", 0),
        ("0.5", 0.5),
        ("1:30", "1:30"),
        ("2026-01-02", "2026-01-02"),
        ("12345678901234567890123", 12345678901234567890123),
        ("false", False),
        ("'no'", "no"),
        ("{no: 1}", {"no": 1}),
        ("{007: a, 7: b}", {"007": "a", 7: "b"}),
    ],
)
def test_a_value_stays_as_it_was_typed(tmp_path, typed, value):
    found = settings_of(tmp_path, f"task:\n  agent: a.py:A\n  options:\n    x: {typed}\n")
    override = read_overrides([f"task.options.x={typed}"])["task.options.x"]
    assert repr(found.task.options["x"]) == repr(override) == repr(value)


def test_a_setting_with_a_type_reads_what_was_meant(tmp_path):
    found = settings_of(tmp_path, "seed: 010\nevaluate: {tips: yes}\n")
    assert (found.seed, found.evaluate.tips) == (10, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task:\n  options: {country: NO}\n", "line 2: .*`NO`"),
        ("train:\n  lr: 1\n  lr: 2\n", "line 3: .*lr .*line 2"),
        ("seed: 0b_\n", "line 1: .*`0b_`.* int"),
        ("\nseed: !!int \n", "line 2: .* int"),
        ("seed:\t1\n", "line 1: .*tab"),
        ("data:\n  fields:\n    a: {{b}}\n", "line 3: .*{ .*quotes"),
        ("\nstart: a ${b\n", "line 2: "),
        ("a: &a [*a]\n", "nest .* 64"),
        pytest.param("a: " + "[" * 5000, "nest .* 64", id="brackets"),
        pytest.param(LAUGHS, "100,000", id="aliases"),
        ("seed: !!python/object/apply:os.getpid []\n", "line 1: .*YAML"),
    ],
)
def test_what_is_ambiguous_or_endless_is_refused(tmp_path, text, message):
    with pytest.raises(Malformed, match=rf"params\.yaml.*{message}"):
        settings_of(tmp_path, text)


@given(st.lists(st.sampled_from(SCRAPS)).map("".join))
def test_any_text_gives_settings_or_a_message(tmp_path, text):
    (tmp_path / "params.yaml").write_text(f"a: {text}")
    with suppress(InputError):
        assert "a" in read_layer(tmp_path / "params.yaml").values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_env_file_gives_its_values_as_typed(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(os, "environ", {})
    (tmp_path / ".env").write_bytes("A=007\r\n\r\nexport B = 'café ${A}'\r\n".encode(encoding))
    load_env_file(tmp_path)
    assert dict(os.environ) == {"A": "007", "B": "café ${A}"}


def test_a_name_with_two_values_in_an_env_file_is_refused(tmp_path):
    (tmp_path / ".env").write_text("A=first\n\nA=second\n")
    with pytest.raises(Conflict, match=r"\.env, line 3: A\b\D*$"):
        load_env_file(tmp_path)


def test_an_env_file_in_a_code_page_is_refused_without_showing_its_values(tmp_path):
    (tmp_path / ".env").write_bytes("A=1\r\nB=café\r\n".encode("cp1252"))
    with pytest.raises(Malformed, match=r"\.env, line 2: .*UTF-8") as refusal:
        load_env_file(tmp_path)
    assert "caf" not in str(refusal.value)
