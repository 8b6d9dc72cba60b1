"""Whether each version's algorithm has what it needs, and the hashes of its code and data."""

import importlib.util
import inspect
from collections.abc import Callable, Collection
from pathlib import Path

from etude.algorithms.grpo import estimator
from etude.collection.sources.written import read_examples
from etude.config.algorithm import ESTIMATORS, EXPERT
from etude.config.compose import Config, VersionLine, blamed_on
from etude.config.references import passed, resolve_function
from etude.config.settings import ModelSettings, Settings
from etude.engines.hub import pin
from etude.pipeline.engine_checks import training_lines
from etude.runner.spec import code_hash
from etude.schema.errors import (
    Conflict,
    InvalidCode,
    InvalidValue,
    MissingValue,
    NotEnoughData,
    NotEnoughHardware,
    NotInstalled,
    UnknownName,
    Unsupported,
    suggest,
)
from etude.schema.identity import digest
from etude.training.placement import NO_LAG, gpus_left
from etude.utils.signatures import wanted_arguments

ROLES = ("teacher", "critic", "editor")


def check_trainers(config: Config) -> None:
    for line in training_lines(config, "verl"):
        with blamed_on(line, "algorithm"):
            if line.settings.algorithm.name == "ppo":
                raise Unsupported(
                    "the verl trainer cannot run ppo, since it has no value head here. Use "
                    "`trainer: embedded`, or grpo, rloo, sft or dpo."
                )
            if passed(line.settings.algorithm.loss or "") is not None:
                raise InvalidValue("verl's processes import a loss by name. Write file.py:name.")


def check_staleness(config: Config) -> None:
    for line in config.versions.values():
        run, algorithm = line.settings, line.settings.algorithm
        if not run.train.max_staleness or run.train.online_steps == 1:
            continue
        with blamed_on(line, "train", "max_staleness"):
            if not algorithm.samples_itself:
                raise Unsupported(
                    "train.max_staleness is for algorithms that train weights on the model's own "
                    "rollouts. Set it to 0 for this version."
                )
            if algorithm.name == "empo2" or algorithm.groups_with_signal:
                cause = "empo2" if algorithm.name == "empo2" else "algorithm.groups_with_signal"
                raise Conflict(
                    f"with {cause}, a round's rollouts follow from those before them, so none can "
                    "be sampled ahead. Set train.max_staleness to 0."
                )
            if run.runners.name != "ray" and gpus_left(run.model, run.sampler, run.trainer) == []:
                raise NotEnoughHardware(NO_LAG)


class AlgorithmChecks:
    """Fifty lines with one algorithm read its file and its code once."""

    def __init__(self, run: Settings, templates: Collection[str], tasks: int, root: Path) -> None:
        self._run, self._templates, self._tasks, self._root = run, templates, tasks, root
        self._hashes: dict[str, dict[str, str]] = {}

    def hashes(self, line: VersionLine) -> dict[str, str]:
        """By the key that names each function or file. Raises if the line cannot run."""
        self._check_fit(line)
        key = line.settings.algorithm.model_dump_json()
        if key not in self._hashes:
            self._check_names(line)
            self._hashes[key] = self._read(line)
        return self._hashes[key]

    def embedder(self, line: VersionLine) -> ModelSettings | None:
        if (algorithm := line.settings.algorithm).name != "empo2":
            return None
        if line.settings.sampler.name == "openai":
            raise Unsupported(
                f"{line.place('sampler')}: empo2 needs each prompt's ids with tips and without, "
                "which an endpoint does not give. Use `embedded` or `vllm`."
            )
        with blamed_on(line, "algorithm", "embedder"):
            if not importlib.util.find_spec("torch"):
                raise NotInstalled("finding tips needs Etude's `embedded` extra. Install it.")
            return pin(ModelSettings(path=algorithm.embedder), self._root)

    def _check_fit(self, line: VersionLine) -> None:
        algorithm, collect = line.settings.algorithm, line.settings.collect
        with blamed_on(line, "algorithm", "groups_with_signal"):
            if (algorithm.groups_with_signal or 0) > algorithm.max_draws * collect.tasks:
                raise Conflict(
                    f"{algorithm.max_draws} draws of {collect.tasks} tasks cannot give "
                    f"{algorithm.groups_with_signal} groups. Raise algorithm.max_draws."
                )
        with blamed_on(line, "algorithm", "held_out_tasks"):
            if algorithm.searches and algorithm.held_out_tasks >= self._tasks:
                raise NotEnoughData(
                    f"holding out {algorithm.held_out_tasks} of {self._tasks} training tasks "
                    "leaves none. Lower algorithm.held_out_tasks."
                )

    def _check_names(self, line: VersionLine) -> None:
        algorithm, helpers = line.settings.algorithm, self._run.auxiliary_models
        for role in ROLES:
            name = getattr(algorithm, role)
            if name and name not in helpers and (role, name) != ("teacher", EXPERT):
                hint = suggest(name, helpers) if helpers else "Add its endpoint there."
                raise UnknownName(
                    f"{line.place('algorithm', role)}: algorithm.{role} is '{name}', which is not "
                    f"under auxiliary_models. {hint}"
                )
        with blamed_on(line, "algorithm", "resource"):
            if algorithm.name == "custom" and not algorithm.function:
                raise MissingValue("name your algorithm, as in `algorithm: my_search.py:search`.")
            if algorithm.name != "apo":
                return
            if not self._templates:
                raise MissingValue(
                    "APO rewrites a prompt template, and this task has none. Put the agent's "
                    "prompt under `resources`, and have the agent name it."
                )
            if algorithm.template_among(self._templates) not in self._templates:
                hint = suggest(algorithm.resource or "", self._templates)
                raise MissingValue(f"algorithm.resource must name the template to rewrite. {hint}")

    def _read(self, line: VersionLine) -> dict[str, str]:
        algorithm, root, hashes = line.settings.algorithm, self._root, {}
        for key in ("advantage", "loss", "function"):
            if (reference := getattr(algorithm, key)) in (None, *ESTIMATORS * (key == "advantage")):
                continue
            with blamed_on(line, "algorithm", key):
                function = resolve_function(reference, root)
                if key == "advantage":
                    estimator(reference, root)
                elif key == "function":
                    wanted_arguments(
                        function, "algorithm", [*self._templates, *self._run.auxiliary_models]
                    )
                else:
                    _check_loss(reference, function)
                hashes[key] = code_hash([reference], [], root)
        if algorithm.file and algorithm.trains_weights:
            with blamed_on(line, "algorithm", "file"):
                rows = read_examples(algorithm.file, self._run.data, algorithm.name, root)
            hashes["file"] = digest([row.values for row in rows])
        return hashes


def _check_loss(reference: str, function: Callable[..., object]) -> None:
    try:
        inspect.signature(function).bind("inputs")
    except TypeError:
        raise InvalidCode(f"{reference} must take one argument, `inputs`.") from None
