"""Where a user learns that the model was cut off while thinking."""

import shutil

from etude.api.dev import try_out
from etude.config.compose import compose
from etude.config.plans import TrackPlan
from etude.schema.tables import TASKS
from etude.tracking.run_record import whole_run
from tests.support.chat_templates import STAND_INS


def test_dev_the_stages_the_report_and_the_metrics_all_say_so(project, tmp_path, caplog):
    # The template opens the reasoning, which a random model never closes.
    model = shutil.copytree(project.params["model"]["path"], tmp_path / "thinker")
    (model / "chat_template.jinja").write_text(STAND_INS["always_thinks"])
    project.set(
        model={"path": str(model)},
        collect={"tasks": 2, "group_size": 2, "max_tokens": 4},
        evaluate={"val_tasks": 2, "test_tasks": 2, "max_tokens": 4},
        tracking={"monitors": []},
    )
    project.run_all()
    assert "cut off after 4 tokens while the model was thinking" in caplog.text
    for name in ("summary.txt", "index.html"):
        said = " ".join((project.files.report / name).read_text().split())
        assert "cut off while the model was thinking, and so had no answer: up to 100%" in said
        assert "Raise collect.max_tokens and evaluate.max_tokens" in said
    _, v1 = whole_run(project.files, TrackPlan.read(project.files.plan("track"))).versions
    assert [v1.metrics[f"{s}/cut_off_thinking"].values for s in ("train", "val")] == [{1: 1}] * 2

    tasks = list(TASKS.read(project.files.tasks("train")))
    warnings = try_out(compose(project.root), project.files, tasks, 1, 2, None).warnings
    assert any("thinking, and so with no answer: 2. Raise collect.max" in w for w in warnings)
