"""What `flows/serve.py` says when it cannot begin."""

import socket
import sys

import pytest

from tests.support.projects import REPOSITORY


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0 2 * * *", "61 2 * * *", "prefect.yaml, deployment 2: cron: "),
        ("flows/regression.py", "flows/absent.py", "prefect.yaml, deployment 3: "),
        ('cron: "0 2 * * *"', "interval: 3600", "Set PREFECT_API_URL"),
    ],
)
def test_a_bad_deployment_or_a_taken_port_gets_one_message(project, tmp_path, old, new, message):
    text = (REPOSITORY / "prefect.yaml").read_text()
    (project.root / "prefect.yaml").write_text(text.replace(old, new))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        output = project.command(
            *(sys.executable, "flows/serve.py"),
            status=2,
            PREFECT_HOME=str(tmp_path / "prefect"),
            PREFECT_API_URL="",
            PREFECT_SERVER_API_PORT=str(taken.getsockname()[1]),
        )
    [line] = output.splitlines()
    assert message in line


def test_an_env_file_that_prefect_cannot_read_is_named(project, tmp_path):
    (project.root / ".env").write_text("A=1\n", encoding="utf-16")
    home = str(tmp_path / "prefect")
    output = project.command(sys.executable, "flows/train.py", status=1, PREFECT_HOME=home)
    assert output.strip().endswith(".env too, and only as UTF-8. Save it so.")
