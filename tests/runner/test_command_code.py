"""Which of a project's files rerun an agent that is a command."""

import pytest

from etude.config.settings import TaskSettings
from etude.runner.spec import agent_hash

PROJECTS = {
    "python agent.py 2> log.txt": {
        "agent.py": "import helper\nopen('solution.py', 'w')",
        "helper.py": "def score():\n    from tools.sums import add",
        "tools/__init__.py": "",
        "tools/sums.py": "",
    },
    "python -m agent": {"agent/__main__.py": "from . import (\n reward)", "agent/reward.py": ""},
    "cd 'my bot' && python main.py": {"my bot/main.py": "import reward", "my bot/reward.py": ""},
    "uv run bot": {"pyproject.toml": 'bot = "my_bot.cli:main"', "src/my_bot/cli.py": ""},
    "npm start": {
        "package.json": '{"scripts": {"start": "tsc && node dist/agent.js"}}',
        "src/agent.ts": "import { a } from './lib/my-tools.js'; write('solution.py')",
        "src/lib/my-tools.ts": 'const b = require("../reward")',
        "src/reward/index.js": "",
    },
    "make -s": {"Makefile": "all:\n\tsh run.sh", "run.sh": "ruby bot.rb", "bot.rb": ""},
    "go run ./cmd/bot": {"cmd/bot/main.go": "", "cmd/bot/reward.go": ""},
}
OTHERS = (
    *("params.yaml", "tasks.json", "log.txt", "train.py", "solution.py", "dist/agent.js"),
    *("runs/v0/agent.py", "node_modules/index.js", ".venv/helper.py", "work/3/helper.py"),
)


@pytest.mark.parametrize("command", PROJECTS)
def test_only_the_code_that_a_command_reaches_reruns_it(command, tmp_path):
    def write(name, text):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def hashed():
        return agent_hash(TaskSettings(command=command), tmp_path)

    for name, text in PROJECTS[command].items():
        write(name, text)
    for name, text in PROJECTS[command].items():
        before = hashed()
        write(name, text + "\n")
        assert hashed() != before, name
    before = hashed()
    for name in OTHERS:
        write(name, "")
        assert hashed() == before, name
