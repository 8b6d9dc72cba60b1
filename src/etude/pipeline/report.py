"""Picks the best version on validation, and has the gate decide about it."""

from dataclasses import asdict

from etude.evaluate.intervals import estimate_mean
from etude.evaluate.scores import pair
from etude.pipeline.evaluate import metrics_of
from etude.pipeline.gate.contest import Contest, Outcome
from etude.pipeline.plans import EvaluatePlan, ReportPlan
from etude.pipeline.results import read_result
from etude.pipeline.summary import write_summary
from etude.pipeline.work import work_folder
from etude.schema.files import remove, write_json
from etude.schema.identity import file_digest
from etude.schema.layout import METRICS_FILE, START, Project
from etude.schema.records import Json


def report(project: Project) -> None:
    plan = ReportPlan.read(project.plan("report"))
    results = {name: read_result(project, name) for name in [START, *plan.parents]}
    rewards = {name: r.validation["reward"] for name, r in results.items() if r.validation}
    inputs = (plan.key, file_digest(project.tasks("val")), file_digest(project.tasks("test")))
    with work_folder(project, "report", *inputs) as work:
        remove(project.test(START).parent)
        outcome = Contest(project, plan, rewards, work).decide()
        verdict = _verdict(outcome, plan.evaluation)
        write_json(project.report / METRICS_FILE, verdict)
        outcome.decision.write(project.report)
        write_summary(project.report, results, plan, verdict, outcome.decision)


def _verdict(outcome: Outcome, plan: EvaluatePlan) -> Json:
    baseline, tested = outcome.baseline, outcome.tested
    if tested:
        paired = pair(baseline.rollouts, tested.rollouts, plan.task.failure_reward, plan.split_by)
        before, after, gain = paired.before, paired.after, asdict(estimate_mean(paired.gains))
    else:
        before, after, gain = metrics_of(baseline.rollouts, plan)["reward"], None, {}
    evaluations = {evaluation.name: evaluation for evaluation in (baseline, tested) if evaluation}
    return {
        "best": outcome.best,
        "baseline": baseline.name,
        "val_reward": outcome.decision.validation[outcome.best],
        "test_tasks": len({rollout.task_id for rollout in baseline.rollouts}),
        "baseline_reward": before,
        "best_reward": after,
        "gain": gain.get("mean"),
        "gain_low": gain.get("low"),
        "gain_high": gain.get("high"),
        "unscored": sum(r.reward is None for e in evaluations.values() for r in e.rollouts),
    }
