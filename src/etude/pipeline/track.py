"""Acts on the gate's decision, and publishes the run: its page, the trackers and the notices."""

from etude.evaluate.decision import Decision
from etude.history.backup import back_up
from etude.history.folder import History
from etude.pipeline.budget import end_budget
from etude.pipeline.gate.notices import announce, deploy
from etude.pipeline.gate.promotion import act_on, standing
from etude.pipeline.page import write_page
from etude.pipeline.publishing import mirror
from etude.pipeline.publishing.track_plan import TrackPlan
from etude.pipeline.storing.results import persist, store_checkpoints
from etude.pipeline.work import discard_finished
from etude.schema.display import printable
from etude.schema.layout import PAGE_FILE, SUMMARY_FILE, Project


def track(project: Project) -> None:
    discard_finished(project)
    end_budget(project)
    gate = TrackPlan.read(project.plan("track")).gate
    history, decision = History.of(project), Decision.read(project.report)
    # Before a promotion, after which `start: champion` would begin another run.
    mirror.save_record(project)
    mirror.follow_alias(project)
    act_on(project, decision, gate)
    back_up(history, project.history_backup)
    write_page(project)
    summary = (project.report / SUMMARY_FILE).read_text(encoding="utf-8")
    print(printable(f"\n{summary}{standing(history, decision)}"))
    print(f"\nThe report is {project.report / PAGE_FILE}.", flush=True)
    mirror.sync(project)
    announce(project, gate)
    deploy(project, gate)
    store_checkpoints(project)
    persist(project, is_finished=True)
