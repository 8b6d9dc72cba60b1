"""Whether the samplers and trainers that a run names can do what it asks of them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from etude.config.compose import Composed, Config, VersionLine, blamed_on
from etude.config.settings import ModelSettings, SamplerSettings
from etude.config.verl.keys import RULES, hint_for, is_unlisted
from etude.config.verl.schema import Schema
from etude.config.verl.section import report
from etude.engines.interpreters import interpreter, package_folder
from etude.engines.vllm.checks import check_settings
from etude.engines.vllm.completions import HIGHEST_TEMPERATURE
from etude.engines.vllm.devices import first_gpu, visible_gpus
from etude.schema.errors import InputError, NotEnoughHardware, TooLarge, UnknownName, Unsupported
from etude.schema.layout import START


def training_lines(config: Config, trainer: str) -> list[VersionLine]:
    return [
        line
        for line in config.versions.values()
        if line.settings.trainer.name == trainer and line.settings.algorithm.trains_weights
    ]


def distinct_samplers(config: Config, *names: str) -> list[Composed]:
    """The first place where each sampler of these kinds is used."""
    found: list[Composed] = []
    for scope in config.everywhere:
        sampler = scope.settings.sampler
        if sampler.name in names and all(sampler != seen.settings.sampler for seen in found):
            found.append(scope)
    return found


def training_endpoints(config: Config) -> list[SamplerSettings]:
    lines = [line.settings for line in config.versions.values()]
    trained_on = [line.sampler for line in lines if line.algorithm.samples_itself]
    endpoints = [scope.settings.sampler for scope in distinct_samplers(config, "openai")]
    return [sampler for sampler in endpoints if sampler in trained_on]


def check_samplers(config: Config) -> None:
    """Nothing can give an endpoint new weights, so it can stand for v0 alone."""
    run = config.settings
    for name, line in config.versions.items():
        sampler, trains = line.settings.sampler, line.settings.algorithm.trains_weights
        with blamed_on(line, "sampler"):
            if run.sampler.name == "openai" and (trains or sampler != run.sampler):
                raise Unsupported(
                    f"{name} could not be run on the `openai` sampler, whose weights Etude cannot "
                    "change. Use `algorithm: apo` or `baseline` and one sampler, or train with "
                    "`embedded` or `vllm`."
                )
            is_later = line.parent != START or line.settings.train.online_steps > 1
            if run.sampler.name != "openai" and sampler.name == "openai" and is_later:
                raise Unsupported(
                    f"{name} needs rollouts from trained weights, which an endpoint does not "
                    f"have. Use `openai` only in a line from {START}, with one round."
                )
        _check_temperature(line, "collect")
    _check_temperature(config, "evaluate")


def _check_temperature(scope: Composed, section: str) -> None:
    temperature = getattr(scope.settings, section).temperature
    if scope.settings.sampler.name == "vllm" and temperature > HIGHEST_TEMPERATURE:
        raise TooLarge(
            f"{scope.place(section, 'temperature')}: vLLM takes a temperature of at most "
            f"{HIGHEST_TEMPERATURE}. Lower {section}.temperature."
        )


def check_vllm(config: Config, model: ModelSettings, root: Path) -> None:
    for scope in distinct_samplers(config, "vllm"):
        with blamed_on(scope, "sampler"):
            # Ray's nodes have GPUs of their own.
            is_elsewhere = scope.settings.runners.places(scope.settings.sampler)
            here = model.model_copy(update={"device": "cpu"}) if is_elsewhere else model
            check_settings(here, scope.settings.sampler, root)


def check_quantization(config: Config) -> None:
    if config.settings.model.quantization and training_lines(config, "verl"):
        raise Unsupported(
            f"{config.place('model', 'quantization')}: verl cannot shard quantized weights. "
            "Remove model.quantization, or use `trainer: embedded`."
        )


def check_verl(config: Config, root: Path) -> None:
    lines, model = training_lines(config, "verl"), config.settings.model
    for python, line in {line.settings.trainer.python: line for line in lines[::-1]}.items():
        with blamed_on(line, "trainer", "python"):
            package_folder("verl", interpreter("verl", python, root))
    gpus = visible_gpus() if lines and model.device != "cpu" else []
    free = len(gpus[first_gpu(model.device) :])
    for line in lines if gpus else []:
        is_here = not line.settings.runners.places(line.settings.trainer)
        if is_here and (wanted := line.settings.trainer.devices or 1) > free:
            raise NotEnoughHardware(
                f"{line.place('trainer', 'devices')}: verl needs {wanted} GPUs, but {free} are "
                "visible. Lower trainer.devices, or set model.device to `cpu` for a dry run."
            )


def check_verl_keys(config: Config, root: Path) -> None:
    """Against verl's own configuration. Without verl, the keys that Etude knows still work."""
    schemas: dict[str | None, Schema | None] = {}
    for scope in config.everywhere:
        if scope.verl and (python := scope.settings.trainer.python) not in schemas:
            schemas[python] = _schema(python, root)
        for item in scope.verl:
            name, place, schema = item.key.name, item.key.place, schemas[python]
            if schema and name not in schema and not is_unlisted(name):
                raise UnknownName(f"{place}: verl has no key '{name}'. {schema.hint(name)}")
            if item.outcome is None:
                near = "" if schema else Schema(RULES).nearest(name)
                hint = f"{hint_for(name)} {near}".strip()
                raise Unsupported(f"{place}: Etude cannot apply verl's {name}. {hint}")


def _schema(setting: str | None, root: Path) -> Schema | None:
    with suppress(InputError):
        folder = package_folder("verl", interpreter("verl", setting, root))
        return Schema.read(folder)
    return None


def notes(config: Config) -> Iterator[str]:
    """What overrode what, and what each of verl's keys does. A version adds only what differs."""
    shared = [*config.notes, *report(config.verl, config.settings)]
    yield from shared
    versions: dict[str, list[str]] = {}
    for name, line in config.versions.items():
        for note in [*line.notes, *report(line.verl, line.settings)]:
            if note not in shared:
                versions.setdefault(note, []).append(name)
    yield from (f"In {', '.join(names)}: {note}" for note, names in versions.items())
