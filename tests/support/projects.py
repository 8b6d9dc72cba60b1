"""A copy of the repository's own pipeline, set to a tiny model and the probe task."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import yaml

from etude.schema.layout import Project

REPOSITORY = Path(__file__).parents[2]
VERSION_STAGES = ("collect", "adapt", "train", "evaluate")


class ProbeProject:
    def __init__(self, root, model):
        self.root = root
        self.files = Project(root)
        for name in ("conf", "stages", "flows"):
            shutil.copytree(REPOSITORY / name, root / name)
        for name in ("dvc.yaml", ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore"):
            (root / name).parent.mkdir(exist_ok=True)
            shutil.copy(REPOSITORY / name, root / name)
        shutil.copy(Path(__file__).with_name("probe_agent.py"), root)
        self.params = {
            "task": {"agent": "probe_agent.py:solve", "generator": "probe_agent.py:generate"},
            "model": {"path": str(model), "device": "cpu"},
            "sampler": {"cache_mb": 8},
            "data": {"generated_tasks": 40},
            "collect": {"tasks": 8, "group_size": 8, "max_tokens": 1},
            "train": {"lr": 0.005, "minibatches": 4},
            "evaluate": {"val_tasks": 10, "test_tasks": 20, "max_tokens": 1},
            "versions": {"v1": {"from": "v0"}},
        }
        self.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Forgets the project's modules, so that the next project's are its own."""
        if str(self.root) in sys.path:
            sys.path.remove(str(self.root))
        for module in self.root.glob("*.py"):
            sys.modules.pop(module.stem, None)

    def set(self, **sections):
        for name, value in sections.items():
            is_mapping = isinstance(value, dict) and isinstance(self.params.get(name), dict)
            self.params[name] = self.params[name] | value if is_mapping else value
        (self.root / "params.yaml").write_text(yaml.safe_dump(self.params, sort_keys=False))

    def stage(self, stage, *arguments):
        getattr(importlib.import_module(f"etude.pipeline.stages.{stage}"), stage)(
            self.files, *arguments
        )

    def prepare(self):
        for stage in ("plan", "tasks", "setup"):
            self.stage(stage)

    def make(self, version):
        """Trains a version in this process, without evaluating it."""
        for stage in VERSION_STAGES[:-1]:
            self.stage(stage, version)

    def run_all(self):
        self.prepare()
        self.stage("evaluate", "v0")
        for version in self.params["versions"]:
            self.make(version)
            self.stage("evaluate", version)
        self.stage("report")
        self.stage("track")

    def command(self, *arguments, status=0, **environment):
        result = subprocess.run(
            arguments,
            cwd=self.root,
            env=self.environment(**environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    @contextmanager
    def serving(self, *arguments, **environment):
        """Yields the address of `etude serve`, which must then stop cleanly."""
        command, env = (
            ["etude", "serve", "--port", "0", *arguments],
            self.environment(**environment),
        )
        with subprocess.Popen(
            command, cwd=self.root, env=env, stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                yield next(line for line in server.stderr if " is at " in line).split()[-1]
            finally:
                server.terminate()
        assert server.returncode == 0

    def environment(self, **others):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        identity = {
            f"GIT_{role}_{part}": value
            for role in ("AUTHOR", "COMMITTER")
            for part, value in (("NAME", "tests"), ("EMAIL", "tests@example.invalid"))
        }
        return os.environ | {"PATH": path} | identity | others

    def commit(self):
        self.command("git", "init", "--quiet")
        self.command("git", "add", "--all")
        self.command("git", "commit", "--quiet", "--message", "A project")

    def json(self, path):
        return json.loads((self.root / path).read_text())

    def snapshot(self, pattern="runs/**/*"):
        return {
            path.relative_to(self.root).as_posix(): path.read_bytes()
            for path in self.root.glob(pattern)
            if path.is_file() and "_work" not in path.parts
        }
