"""`paths: s3` against MinIO, and `paths: gcs` against an emulator, both on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import islice

import fsspec
import pytest

from etude.config.settings import DataSettings
from etude.data.dataset import read_rows
from etude.schema.errors import (
    Damaged,
    Inaccessible,
    InvalidValue,
    Malformed,
    NotFound,
    Outage,
    Unsupported,
)
from etude.schema.version import Version
from etude.storage import download, upload
from etude.utils.processes import child_process
from tests.support.probe_agent import generate
from tests.support.processes import free_port, wait_until, words_in
from tests.support.projects import REPOSITORY
from tests.support.serving import check_merging_and_erasure

# Dies in place of its nth file.
DIE_IN_UPLOAD = """
import itertools, os, signal, sys
from pathlib import Path
import fsspec
from etude.storage import upload

kind, calls = type(fsspec.url_to_fs(sys.argv[2])[0]), itertools.count(1)
put = kind._put_file

async def fatal(*arguments, **options):
    if next(calls) == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
    return await put(*arguments, **options)

kind._put_file = fatal
upload(Path(sys.argv[1]), sys.argv[2])
"""


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@pytest.fixture
def bucket(request, tmp_path, monkeypatch):
    """The URL of a new one. With these variables no client looks for a cloud's own credentials."""
    scheme, port = getattr(request, "param", "s3"), free_port()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "MINIO_ROOT_USER"], "etude-tests"),
        **dict.fromkeys(["AWS_SECRET_ACCESS_KEY", "MINIO_ROOT_PASSWORD"], "not-a-real-secret"),
        **dict.fromkeys(["AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"], "true"),
        **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER"], "off"),
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "FSSPEC_GS_TOKEN": "anon",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    minio = shutil.which("minio") or REPOSITORY / ".venv/minio/bin/minio"
    emulator = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"]
    command = {
        "s3": [minio, "server", "--quiet", f"--address=127.0.0.1:{port}", tmp_path / "objects"],
        "gs": [*emulator, "--host=127.0.0.1", f"--port={port}", "--default-bucket=bucket"],
    }[scheme]
    with child_process(command, cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path)}) as server:
        wait_until(lambda: is_listening(port) or server.poll() is not None)
        fsspec.get_filesystem_class(scheme).clear_instance_cache()
        if scheme == "s3":
            fsspec.filesystem("s3").mkdir("bucket")
        yield f"{scheme}://bucket"


def names_in(url):
    files, path = fsspec.url_to_fs(url, use_listings_cache=False)
    return {name.removeprefix(f"{path}/") for name in files.find(path)}


def write(url, text):
    files, path = fsspec.url_to_fs(url)
    files.pipe_file(path, text.encode())


both = pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)


@both
def test_a_new_clone_pulls_a_run_and_computes_nothing_again(project, bucket, tmp_path):
    lines = "".join(json.dumps(task) + "\n" for task in islice(generate("any", 0), 60))
    write(f"{bucket}/tasks.jsonl", lines)
    is_s3 = bucket.startswith("s3")
    paths = {"root": f"{bucket}/agent", "persist_root": f"{bucket}/kept"}
    project.set(paths={"preset": "s3" if is_s3 else "gcs", **paths})
    project.set(data={"path": f"{bucket}/tasks.jsonl"}, tracking={"monitors": []})
    project.commit()
    project.command("dvc", "repro")
    if not is_s3:
        project.command("dvc", "remote", "modify", "etude", "allow_anonymous_login", "true")
    project.command("dvc", "push")
    project.commit()
    results, version = project.snapshot(), Version.read(project.files.checkpoint("v1"))

    [run] = {name.split("/")[0] for name in names_in(f"{bucket}/kept")}
    kept = names_in(f"{bucket}/kept/{run}")
    assert {"report/index.html", "eval/v1/metrics.json", "logs/stages.log", "params.yaml"} <= kept
    assert f"checkpoints/{version.id}/version.json" in kept

    subprocess.run(["git", "clone", "--quiet", project.root, tmp_path / "clone"], check=True)
    shutil.rmtree(project.root)
    (tmp_path / "clone").rename(project.root)
    project.command("dvc", "pull", "--allow-missing")
    assert project.snapshot("runs/v*/**/*") == {
        k: v for k, v in results.items() if k[:6] == "runs/v"
    }
    said = project.command("dvc", "repro", PROBE_JOURNAL=str(tmp_path / "journal"))
    ran = {line.split("'")[1] for line in said.splitlines() if line.startswith("Running stage")}
    assert ran - {"track"} == {"plan"}
    assert not words_in(tmp_path / "journal")

    project.set(start=f"{bucket}/agent/checkpoints/{version.id}")
    project.prepare()
    assert Version.read(project.files.checkpoint("v0")) == version


@both
def test_an_interrupted_upload_never_looks_whole(project, bucket, tmp_path):
    project.prepare()
    project.make("v1")
    checkpoint = project.files.checkpoint("v1")
    files = project.snapshot("runs/v1/checkpoint/**/*")
    url = f"{bucket}/cut/{Version.read(checkpoint).id}"
    for fatal, sent in [(2, 1), (len(files) - 1, len(files) - 1)]:
        arguments = (checkpoint, f"{bucket}/cut", str(fatal))
        project.command(sys.executable, "-c", DIE_IN_UPLOAD, *arguments, status=-signal.SIGKILL)
        assert len(names_in(url)) == sent
        project.set(start=url)
        with pytest.raises(NotFound, match=r"line \d+.*version\.json"):
            project.stage("plan")
    assert upload(checkpoint, f"{bucket}/cut") == url
    shutil.rmtree(checkpoint)
    download(url, checkpoint)
    assert project.snapshot("runs/v1/checkpoint/**/*") == files

    write(f"{url}/adapter/adapter_model.safetensors", "cut short")
    with pytest.raises(Damaged):
        download(url, tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_what_goes_wrong_with_storage_is_named(bucket, tmp_path, monkeypatch):
    def read(url):
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        return read_rows(DataSettings(path=url), tmp_path)

    write(f"{bucket}/bad.jsonl", '{"a": 1}\n{"a":\n')
    write(f"{bucket}/good.csv", "a\n007\n")
    [row] = read(f"{bucket}/good.csv")
    assert (row.place, row.values) == ("s3://bucket/good.csv, line 2", {"a": "007"})
    for url, kind, said in [
        (f"{bucket}/bad.jsonl", Malformed, "^s3://bucket/bad.jsonl, line 3"),
        (f"{bucket}/none.jsonl", NotFound, "^s3://bucket/none.jsonl"),
        ("ftp://127.0.0.1/tasks.jsonl", Unsupported, "s3:// or gs://"),
    ]:
        with pytest.raises(kind, match=said):
            read(url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    with pytest.raises(Inaccessible, match=r"good\.csv"):
        read(f"{bucket}/good.csv")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(Outage, match=r"good\.csv"):
        read(f"{bucket}/good.csv")


@pytest.mark.parametrize(
    ("paths", "kind", "said"),
    [
        ("s3", InvalidValue, "root: s3://bucket/folder"),
        ({"preset": "gcs", "root": "s3://bucket"}, InvalidValue, "root: gs://bucket/folder"),
        ({"root": "s3://bucket"}, InvalidValue, "`root`.*`s3` or `gcs`"),
        ({"preset": "s3", "root": "s3://key:secret@bucket"}, InvalidValue, "user or query"),
        ({"persist_root": "ftp://127.0.0.1/kept"}, Unsupported, "s3:// or gs://"),
    ],
    ids=str,
)
def test_bad_paths_stop_the_plan(project, paths, kind, said):
    project.set(paths=paths)
    with pytest.raises(kind, match=rf"params.yaml, line \d+.*{said}"):
        project.stage("plan")


def test_a_failed_stage_sends_its_log_to_a_persist_root_that_is_a_folder(project, tmp_path):
    project.set(paths={"persist_root": str(tmp_path / "kept")})
    project.prepare()
    project.command(sys.executable, "stages/evaluate.py", "v0", status=4, PROBE_OUTAGE="1")
    [log] = (tmp_path / "kept").glob("*/logs/stages.log")
    assert "evaluate@v0: TooManyErrors" in log.read_text()
    assert "the judge is down" in log.read_text()


@pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)
def test_servers_merge_their_traffic_through_a_bucket(bucket, tmp_path):
    check_merging_and_erasure(tmp_path, f"{bucket}/traffic")
