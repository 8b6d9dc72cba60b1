"""Runs every check that the configuration calls for."""

from collections.abc import Iterator
from pathlib import Path

from etude.cli.doctor.endpoints import check_endpoints
from etude.cli.doctor.engines import Interpreters, check_engine, uses
from etude.cli.doctor.findings import Check, Finding, checking
from etude.cli.doctor.memory import read_shape
from etude.config.compose import Config, blamed_on, compose
from etude.config.settings import ModelSettings
from etude.engines.hub import config_folder
from etude.engines.vllm.checks import check_values
from etude.pipeline import checks, engine_checks
from etude.schema.layout import Project
from etude.tracking.params import check_tracking


def examine(project: Project) -> Iterator[Finding]:
    """Versions that are alike find the same, which is said once."""
    said = set()
    for check in _checks(project):
        yield from (finding for finding in check.findings if finding not in said)
        said.update(check.findings)


def _checks(project: Project) -> Iterator[Check]:
    root, config = project.root, None
    with checking("settings") as check:
        config = compose(root)
        engine_checks.check_verl_keys(config, root)
        check.say(f"params.yaml composes, with {', '.join(config.versions)}.")
        for note in engine_checks.notes(config):
            check.say(note, "note")
    yield check
    interpreters = Interpreters(root)
    # A run on an endpoint alone needs none of the packages that are asked about.
    if config is None or config.settings.sampler.name != "openai":
        yield interpreters.ask("etude", None)[0]
    if config is None:
        return
    yield from _check_as_plan_does(config, root)
    model, shape, has_tree = config.settings.model, None, False
    if config.settings.sampler.name != "openai":
        with checking("model") as check:
            model = checks.check_model(config, root)
            shape = read_shape(model, config_folder(model, root))
            check.say(
                f"{model.path} has {shape.parameters:,} parameters, and {shape.trainable:,} are "
                "trained. Memory is estimated from these and its layers' sizes, not measured."
            )
            checks.check_start(config, model, project)
        yield check
    engines = list(uses(config, model))
    if shape and any(use.package == "etude" for use in engines):
        with checking("token tree") as check:
            has_tree = _check_tree(check, model, root)
        yield check
    for use in engines:
        yield from check_engine(use, interpreters, shape, has_tree)
    yield from check_endpoints(config, model, root)


def _check_as_plan_does(config: Config, root: Path) -> Iterator[Check]:
    with checking("agent") as check:
        checks.check_agent(config, root)
        check.say(f"{config.settings.task.agent or 'the command'} can be run.")
    yield check
    with checking("runners and tracking") as check:
        checks.check_runners(config)
        check_tracking(config)
        check.say("their settings are sound.")
    yield check
    with checking("engines") as check:
        engine_checks.check_samplers(config)
        engine_checks.check_quantization(config)
        for scope in engine_checks.distinct_samplers(config, "vllm"):
            with blamed_on(scope, "sampler"):
                check_values(config.settings.model, scope.settings.sampler)
        check.say("the samplers and trainers suit the model and the versions.")
    yield check


def _check_tree(check: Check, model: ModelSettings, root: Path) -> bool:
    from etude.engines.embedded.attention import why_tree_unsupported
    from etude.engines.embedded.weights import read_config, tiny_random_model

    config = read_config(config_folder(model, root))
    try:
        reason = why_tree_unsupported(tiny_random_model(config))
    except Exception as error:
        # Not every architecture can be shrunk.
        check.say(
            f"a miniature fails with {type(error).__name__}. `setup` tries the model.", "skip"
        )
        return False
    if reason:
        check.say(
            f"the embedded engine will take its slower plain path, because {reason}. For speed, "
            "choose another model, or vLLM and verl.",
            "warn",
        )
    else:
        check.say("it matches a plain pass in a miniature of the model, with random weights.")
    return reason is None
