"""What a new project holds."""

import json
import re
from itertools import islice
from pathlib import Path

import yaml

from etude.agents.word_problems import generate
from etude.config.presets import bundled_project
from etude.schema.records import Json, Split

AGENT_FILE = "sample_agent.py"
TASKS_FILE = "sample_tasks.jsonl"

_COPIED = (
    "dvc.yaml",
    "prefect.yaml",
    ".env.example",
    "conf/*/*.yaml",
    "stages/*.py",
    "flows/*.py",
    "hpc/*",
)
# What `dvc init` writes, with two settings. The checkout's own config may name a private remote.
_DVC_FILES = {
    ".dvc/config": "[core]\n    analytics = false\n    check_update = false\n",
    ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
}
_DEVELOPMENT_ONLY = "\n# Only for work on Etude itself."
# Twenty of each wording.
_TASK_COUNTS: dict[Split, int] = {"train": 1600, "val": 400, "test": 400}


def new_files() -> dict[str, str]:
    """Their text, by their paths in the project."""
    source = bundled_project()
    copied = [path for pattern in _COPIED for path in sorted(source.glob(pattern))]
    return {
        **{path.relative_to(source).as_posix(): _read(path) for path in copied},
        **_DVC_FILES,
        "params.yaml": _for_the_sample(_read(source / "params.yaml")),
        AGENT_FILE: _read(Path(__file__).with_name("sample") / AGENT_FILE),
        TASKS_FILE: _tasks(),
    }


def ignore_files() -> dict[str, str]:
    """Lines that join any which the folder has already."""
    return {
        name: _read(bundled_project() / name).partition(_DEVELOPMENT_ONLY)[0]
        for name in (".gitignore", ".dvcignore")
    }


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _for_the_sample(params: str) -> str:
    """Changes the text itself, to keep its comments."""
    present, short_replies = yaml.safe_load(params), {"max_tokens": 32}
    sections: Json = {
        "task": {"agent": f"{AGENT_FILE}:solve", "reads": {"question": "text", "answer": "number"}},
        "data": {"path": TASKS_FILE},
        **{key: present.get(key, {}) | short_replies for key in ("collect", "evaluate")},
    }
    for key, section in sections.items():
        line = (
            f"{key}: {yaml.safe_dump(section, default_flow_style=True, sort_keys=False, width=200)}"
        )
        old = re.search(rf"^{key}:.*\n(?: .*\n)*", params, re.MULTILINE)
        params = params.replace(old[0], line, 1) if old else line + params
    return params


def _tasks() -> str:
    made = (t for split, n in _TASK_COUNTS.items() for t in islice(generate(split, seed=0), n))
    distinct = {task["question"]: task for task in made}
    return "".join(json.dumps(task) + "\n" for task in distinct.values())
