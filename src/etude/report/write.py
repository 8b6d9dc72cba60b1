"""Gathers what the page shows from the run's files."""

from datetime import datetime

from etude.config.plans import ReportPlan
from etude.evaluation.results import read_results
from etude.evaluation.targets import read_evaluation
from etude.gate.decision import Decision
from etude.history.folder import History
from etude.report.accounts import ledger, time_spent
from etude.report.changes import changes
from etude.report.charts import gain_chart, learning_curve, length_curve
from etude.report.prompts import diffs, searches
from etude.report.render import render
from etude.report.verdict import verdict
from etude.schema.errors import Mismatch
from etude.schema.files import read_json, write_text
from etude.schema.layout import METRICS_FILE, PAGE_FILE, START, Project


def write_page(project: Project) -> None:
    """Leaves the page as it is, with an InputError, if a later run has replaced its files."""
    plan, decision = ReportPlan.read(project.plan("report")), Decision.read(project.report)
    metrics = read_json(project.report / METRICS_FILE)
    results = read_results(project, (START, *plan.parents))
    candidate = results.get(decision.candidate)
    if candidate is None or candidate.version.id != decision.version_id:
        raise Mismatch(f"{project.report} is of an earlier run. `dvc repro` finishes this one.")
    scores = {name: result.validation for name, result in results.items() if result.validation}
    lengths = {
        name: read_evaluation(name, project.evaluation(name)).measures["length"] for name in scores
    }
    rivals = {metrics["baseline"], *(trial.rival for trial in decision.trials)}
    levels = {n: r for n, r in decision.validation.items() if n in rivals or n not in results}
    page = render(
        written=datetime.now().astimezone(),
        plan=plan,
        decision=decision,
        metrics=metrics,
        results=results,
        lengths=lengths,
        verdict=verdict(History.of(project), decision, metrics),
        gains=gain_chart(metrics, decision.trials, plan.gate.margin),
        curve=learning_curve(scores, plan.parents, levels),
        length_curve=length_curve(lengths, plan.parents),
        diffs=diffs(project, decision, metrics["baseline"]),
        searches=searches(project, plan.parents),
        ledger=ledger(results.values()),
        time_spent=time_spent(results.values()),
        changes=changes(project, plan.evaluation.task, metrics, decision.candidate, [*scores]),
    )
    write_text(project.report / PAGE_FILE, page)
