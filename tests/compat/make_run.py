"""Packs a tiny run in today's format. One that has been released is never made again."""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import etude
from etude.schema.files import FORMAT_VERSION
from tests.support.models import save_tiny_model
from tests.support.projects import ProbeProject

KEPT = (
    *("params.yaml", "dvc.yaml", "conf", "stages", "model"),
    *("runs", "report", "history", "store.db", "expected.json"),
)
LEFT_OUT = ("_work", "__pycache__", "lock", "trackers.lock", "index.html")


def fill_store(path):
    """With a rollout that has ended, one that failed once, and one that waits."""
    with etude.open_store(path) as store:
        store.publish({"prompt": etude.PromptTemplate("What is {a} + 1?")})
        ids = store.enqueue([{"a": "007"}, {"a": 2}, {"a": 3}])
        store.finish(store.dequeue().lease, etude.Outcome("succeeded", 0.5, {"turns": 2}))
        store.finish(store.dequeue().lease, etude.Outcome("errored", error="the tool was down"))
    return ids


def contents(root):
    """What a user reads of v1."""
    frames = etude.load("v1", project=root)._asdict()
    return {name: json.loads(frame.to_json(orient="records")) for name, frame in frames.items()}


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return None if Path(entry.name).name in LEFT_OUT else entry


def main():
    archive = Path(__file__).with_name(f"format-{FORMAT_VERSION}.tar.xz").resolve()
    with tempfile.TemporaryDirectory() as folder, ProbeProject(Path(folder), "model") as project:
        os.chdir(folder)
        project.files = type(project.files)()
        shutil.rmtree("conf")
        Path("conf").mkdir()
        save_tiny_model("llama", Path("model"))
        project.set(
            model={"lora": {"rank": 2, "alpha": 32}},
            resources={"prompt": {"template": "{question}"}},
            collect={"group_size": 16},
            train={"lr": 0.02, "epochs": 2, "online_steps": 2},
            evaluate={"test_tasks": 40},
            tracking={"monitors": []},
        )
        project.run_all()
        assert project.json("report/decision.json")["outcome"] == "passed"
        expected = {"v1": contents(Path()), "store": fill_store("store.db")}
        Path("expected.json").write_text(json.dumps(expected))
        with tarfile.open(archive, "x:xz") as packed:
            for name in KEPT:
                packed.add(name, filter=anonymous)


if __name__ == "__main__":
    main()
