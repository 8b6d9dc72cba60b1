"""Picks the best version on validation, and only then compares it with v0 on the test tasks."""

from etude.evaluate.scores import compare
from etude.pipeline.evaluate import run_held_out
from etude.pipeline.plans import ReportPlan
from etude.pipeline.results import read_result
from etude.pipeline.summary import write_summary
from etude.pipeline.work import work_folder
from etude.schema.files import remove, write_json
from etude.schema.identity import file_digest
from etude.schema.layout import METRICS_FILE, START, Project


def report(project: Project) -> None:
    plan = ReportPlan.read(project.plan("report"))
    results = {name: read_result(project, name) for name in [START, *plan.parents]}
    # A tie goes to the earliest, so a version must beat v0 to be tested at all.
    scores = {name: r.validation["reward"] for name, r in results.items() if r.validation}
    best = max(scores, key=scores.__getitem__)
    with work_folder(project, "report", plan.key, file_digest(project.tasks("test"))) as work:
        remove(project.test(START).parent)
        tested = {
            name: run_held_out(project, plan, name, "test", work, project.test(name))
            for name in dict.fromkeys([START, best])
        }
        before, after, gain = compare(tested[START], tested[best], plan.task.failure_reward)
        verdict = {
            "best": best,
            "test_tasks": len({rollout.task_id for rollout in tested[START]}),
            "baseline_reward": before,
            "best_reward": after,
            "gain": gain.mean,
            "gain_low": gain.low,
            "gain_high": gain.high,
            "unscored": sum(r.reward is None for rollouts in tested.values() for r in rollouts),
        }
        write_json(project.report / METRICS_FILE, verdict)
        write_summary(project.report, results, plan.parents, verdict)
