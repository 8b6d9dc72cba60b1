import pyarrow.parquet as pq
import pytest

from etude.schema.errors import Damaged, NewerFormat
from etude.schema.files import atomic, read_json
from etude.schema.tables import CALLS, ROLLOUTS, are_whole
from tests.support.records import make_call, make_rollout


def test_free_form_values_of_different_shapes_come_back_exactly(tmp_path):
    tools = [[{"name": "a", "parameters": {"x": 1}}], [{"parameters": {"y": [None]}}], None]
    calls = [make_call("r", 0, [1], [2], tools=t, logprobs=[-1 / 3]) for t in tools]
    CALLS.write(tmp_path / "calls.parquet", calls)
    assert list(CALLS.read(tmp_path / "calls.parquet")) == calls
    rollouts = [
        make_rollout("r", task=task) for task in ({"n": 2**70}, {"n": "007", "é": "\ud83d"})
    ]
    ROLLOUTS.write(tmp_path / "rollouts.parquet", rollouts)
    assert list(ROLLOUTS.read(tmp_path / "rollouts.parquet")) == rollouts


def test_one_changed_byte_of_a_page_is_noticed(tmp_path):
    CALLS.write(path := tmp_path / "calls.parquet", [make_call("a-rollout", 0, [1], [2])])
    assert are_whole(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"a-rollout", b"b-rollout", 1))
    assert not are_whole(tmp_path)


def test_a_newer_format_is_refused_by_name(tmp_path):
    table = CALLS.schema.with_metadata({"etude.format_version": "99"}).empty_table()
    pq.write_table(table, tmp_path / "calls.parquet")
    with pytest.raises(NewerFormat, match=r"calls\.parquet: .*format 99"):
        list(CALLS.read(tmp_path / "calls.parquet"))
    (tmp_path / "version.json").write_text('{"format_version": 99}')
    with pytest.raises(NewerFormat, match=r"version\.json: .*format 99"):
        read_json(tmp_path / "version.json")


def test_a_truncated_table_is_named(tmp_path):
    path = tmp_path / "calls.parquet"
    CALLS.write(path, [make_call("r", 0, [1], [2])])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(Damaged, match=r"calls\.parquet"):
        list(CALLS.read(path))


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic(path) as partial:
        partial.write_text("ne")
        raise OSError("the disk is full")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("file", "old")]
