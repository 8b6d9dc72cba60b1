import re
import sys


def test_the_flow_runs_each_stage_as_a_task(project, tmp_path):
    project.commit()
    output = project.command(
        sys.executable,
        "flows/train.py",
        PREFECT_HOME=str(tmp_path / "prefect"),
        PREFECT_API_URL="",
        PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS="180",
    )
    finished = re.findall(r"Task run '(.+?)' - Finished in state Completed", output)
    assert set(finished[:3]) == {"plan", "tasks", "setup"}
    per_version = ["collect@v1", "adapt@v1", "train@v1", "evaluate@v1"]
    assert finished[3:] == ["evaluate_v0", *per_version, "report", "track"]
    assert project.json("report/metrics.json")["test_tasks"] == 20
    assert re.findall(r"Running stage '(.+)'", project.command("dvc", "repro")) == ["plan"]
