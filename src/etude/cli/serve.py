"""`etude serve`"""

import logging
from pathlib import Path

from etude.config import environment
from etude.pipeline.checks import check_version
from etude.pipeline.models import open_model
from etude.pipeline.plans import EvaluatePlan
from etude.pipeline.waiting import until_stopped, wait
from etude.rollouts.gateway.routes import add_serving_routes
from etude.rollouts.http import address_of, demand_token, listening, new_app, serving
from etude.schema.errors import InputError
from etude.schema.files import read_json
from etude.schema.layout import METRICS_FILE, Project

log = logging.getLogger(__name__)


def run(version: str | None, project: Path, host: str | None, port: int) -> None:
    host, token = environment.host(host), environment.token()
    demand_token(host, token)
    files = Project(project)
    if not files.plans.is_dir():
        raise InputError(f"{project.resolve()} has no run. Train first, or give --project.")
    if version is None:
        if not (report := files.report / METRICS_FILE).exists():
            raise InputError("the run has not chosen its best version yet. Give --version.")
        version = str(read_json(report)["best"])
    # As the version was evaluated, so that it behaves as its score says.
    plan = EvaluatePlan.read(files.plan("evaluate"))
    checkpoint = check_version(files, version, plan.model)
    with (
        until_stopped(),
        listening(host, port) as listener,
        open_model(plan.model, plan.sampler, plan.decoding.decoding, project, checkpoint) as model,
    ):
        add_serving_routes(app := new_app(), model, token)
        with serving(app, listener, model.close):
            log.info("%s is at %s/v1", version, address_of(listener))
            wait()
