import json

import pytest

from etude.cli.main import main


def test_tasks_are_printed_with_the_projects_mapping(project, monkeypatch, capsys):
    monkeypatch.chdir(project.root)
    for name in ("mine.csv", "other.csv"):
        (project.root / name).write_text("Body\n007\n")
    project.set(data={"path": "mine.csv", "fields": {"question": "{Body}?"}})
    main(["tasks", "./mine.csv"])
    main(["tasks", "other.csv"])
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert printed == [{"Body": "007", "question": "007?"}, {"Body": "007"}]


def test_bad_input_is_one_message_and_status_2(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(["tasks", "absent.jsonl"])
    assert stop.value.code == 2
    [message] = capsys.readouterr().err.splitlines()
    assert message.startswith("etude: absent.jsonl does not exist.")
