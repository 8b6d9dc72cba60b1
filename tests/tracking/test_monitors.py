"""TensorBoard, Weights & Biases and SwanLab, read back from the files that they wrote."""

import json
import struct
import sys
from collections import defaultdict

import pytest
import yaml

from etude.schema.errors import NotInstalled
from etude.tracking.mirror import sync
from etude.tracking.record import RunRecord, record_files

BLOCK, HEADER = 32768, 7


def entries(file):
    """Of a log in LevelDB's format, which wandb has no reader for."""
    content, at, entry = file.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        if (left := BLOCK - at % BLOCK) < HEADER:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        entry += content[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):  # a whole entry, or the last part of one
            yield entry
            entry = b""


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    events = EventAccumulator(str(folder)).Reload()
    [start] = events.PluginTagToContent("hparams").values()
    params = parse_session_start_info_plugin_data(start).hparams
    points = [
        (tag, e.step, e.value) for tag in events.Tags()["scalars"] for e in events.Scalars(tag)
    ]
    return {name: value.string_value for name, value in params.items()}, points


def read_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = folder.glob("wandb/offline-run-*/*.wandb")
    params, axes, points = {}, {}, []
    for record in map(Record.FromString, entries(file)):
        params |= {item.key: json.loads(item.value_json) for item in record.run.config.update}
        axes[record.metric.name] = record.metric.step_metric
        row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        points += [(name, row[axes[name]], row[name]) for name in row if axes.get(name)]
    return params, points


def read_swanlab(folder):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    [file] = folder.glob("run-*/*.swanlab")
    config = yaml.safe_load((file.parent / "files/config.yaml").read_text())
    scalars = [r.scalar for r in map(Record.FromString, entries(file)) if r.HasField("scalar")]
    points = [(scalar.key, scalar.step, scalar.value.number) for scalar in scalars]
    return {name: entry["value"] for name, entry in config.items()}, points


@pytest.fixture
def one_night(nights, tmp_path, monkeypatch):
    record_files(nights.history.records)[0].unlink()
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("WANDB_MODE", "SWANLAB_MODE"):
        monkeypatch.delenv(variable, raising=False)
    return nights


@pytest.mark.parametrize("read", [read_tensorboard, read_wandb, read_swanlab])
def test_a_monitor_gets_every_point_under_the_same_name_once(one_night, read, caplog):
    monitor = read.__name__.removeprefix("read_")
    one_night.track_with(monitors=[monitor])
    sync(one_night.files)
    written = one_night.snapshot("history/monitors/**/*")
    sync(one_night.files)
    assert one_night.snapshot("history/monitors/**/*") == written
    assert "Warning" not in caplog.text
    [folder] = (one_night.history.folder / "monitors" / monitor).iterdir()
    params, points = read(folder)
    curves = defaultdict(list)
    for name, step, value in points:
        curves[name].append((step, pytest.approx(value, rel=1e-6)))
    record = RunRecord.read(record_files(one_night.history.records)[0])
    assert curves == {name: list(series.values.items()) for name, series in record.metrics.items()}
    assert curves["val/reward"][1] == (1, one_night.json("runs/v1/eval/metrics.json")["reward"])
    assert params["train.lr"] == "0.01"


def test_a_monitor_that_fails_stops_nothing_and_is_tried_again(one_night, monkeypatch, caplog):
    one_night.track_with(monitors=["wandb", "tensorboard"])
    monkeypatch.setenv("WANDB_MODE", "no such mode")
    one_night.stage("track")
    assert "wandb was not updated" in caplog.text
    monitors = one_night.history.folder / "monitors"
    assert [mark.parts[-3] for mark in monitors.glob("*/*/.complete")] == ["tensorboard"]
    monkeypatch.delenv("WANDB_MODE")
    sync(one_night.files)
    assert read_wandb(next((monitors / "wandb").iterdir()))[1]


def test_a_missing_library_stops_the_plan(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "swanlab", None)
    project.set(tracking={"monitors": ["swanlab"]})
    with pytest.raises(NotInstalled, match="`swanlab`"):
        project.stage("plan")
