"""The `report` stage: picks the best version on validation, and has the gate decide about it."""

from dataclasses import asdict
from statistics import fmean

from etude.config.plans import ReportPlan
from etude.evaluation.results import read_results
from etude.evaluation.scores import GainBounds, estimate_mean, pair
from etude.gate.evidence import GateResult, run_gate
from etude.report.summary import write_summary
from etude.schema.files import remove, write_json
from etude.schema.identity import file_digest
from etude.schema.layout import METRICS_FILE, START, Project
from etude.schema.records import Json
from etude.utils.work import work_folder


def report(project: Project) -> None:
    plan = ReportPlan.read(project.plan("report"))
    results = read_results(project, [START, *plan.parents])
    inputs = (plan.key, file_digest(project.tasks("val")), file_digest(project.tasks("test")))
    with work_folder(project, "report", *inputs) as work:
        remove(project.test(START).parent)
        outcome = run_gate(project, plan, results, work)
        verdict = _verdict(outcome, plan)
        write_json(project.report / METRICS_FILE, verdict)
        outcome.decision.write(project.report)
        write_summary(project.report, results, plan, verdict, outcome.decision)


def _verdict(outcome: GateResult, plan: ReportPlan) -> Json:
    baseline, tested, design = outcome.baseline, outcome.tested, outcome.design
    sides = baseline.rollouts, (tested or baseline).rollouts
    paired = pair(*sides, plan.evaluation.task.failure_reward, outcome.earned)
    before, after = (design.even(scores) for scores in (paired.before, paired.after))
    gain = asdict(estimate_mean(design.clusters(paired.gains))) if tested else {}
    open_ends: Json = {}
    if plan.evaluation.task.is_traffic:
        bounds = GainBounds.between(baseline, tested or baseline)
        least, most = (estimate_mean(design.clusters(p.gains)) for p in (bounds.worst, bounds.best))
        gain = asdict(least) | {"high": most.high} if tested else {}
        unknown = (tested or baseline).measures.get("unknown", 1.0)
        open_ends = {"gain_at_most": most.mean if tested else None, "unknown": unknown}
    evaluations = {evaluation.name: evaluation for evaluation in (baseline, tested) if evaluation}
    return {
        "best": outcome.best,
        "baseline": baseline.name,
        "val_reward": outcome.decision.validation[outcome.best],
        "test_tasks": len(before),
        "baseline_reward": fmean(before.values()),
        "best_reward": fmean(after.values()) if tested else None,
        "gain": gain.get("mean"),
        "gain_low": gain.get("low"),
        "gain_high": gain.get("high"),
        "unscored": sum(r.reward is None for e in evaluations.values() for r in e.rollouts),
        **open_ends,
    }
