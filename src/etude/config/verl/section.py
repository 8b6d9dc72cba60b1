"""Reads a `verl:` section, and turns it into Etude's settings and the engine's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from etude.config.interpolation import references_at
from etude.config.layers import Key, Layer, leaves, nested, shown
from etude.config.section import EnvReferenceError
from etude.config.settings import OverridableSettings, Settings
from etude.config.verl import rules
from etude.config.verl.keys import rule_for
from etude.config.verl.rules import (
    ACTOR,
    MODEL,
    Alias,
    FixedValue,
    NoEffect,
    Outcome,
    PassThrough,
    RuleContext,
)
from etude.schema.errors import Conflict, InvalidValue, Unsupported
from etude.schema.records import Json
from etude.schema.variables import resolve, unset_variable


@dataclass(frozen=True)
class VerlKey:
    """One of verl's keys, with its value and its place."""

    name: str
    value: Any
    place: str
    file: Path | str
    line: int
    in_version: bool
    # By their `repr`, the value or its items as interpolations, where they are the environment's.
    references: dict[str, str] = field(default_factory=dict)

    def layer(self, settings: dict[str, Any]) -> Layer:
        lines = {tuple(name.split(".")): self.line for name in settings}
        written = {name: self.written(value) for name, value in settings.items()}
        return Layer(self.file, nested(written), lines, f"verl's {self.name}")

    def written(self, value: Any) -> Any:
        if repr(value) in self.references:
            return self.references[repr(value)]
        if repr([value]) in self.references:
            raise Unsupported(f"{self.place}: verl's {EnvReferenceError((self.name,))}")
        return [*map(self.written, value)] if isinstance(value, list) else value


@dataclass(frozen=True)
class Translated:
    """A key of verl's, with what it becomes here."""

    key: VerlKey
    outcome: Outcome | None  # None for a key that the plan must refuse

    @property
    def targets(self) -> dict[str, Any]:
        if isinstance(self.outcome, PassThrough):
            return {self.outcome.path: self.key.value}
        return self.outcome if isinstance(self.outcome, dict) else {}

    @property
    def is_for_all_versions(self) -> bool:
        return isinstance(self.outcome, dict) and not all(map(_is_versions_own, self.outcome))


def read_section(layer: Layer, inherited: Sequence[VerlKey] | None = None) -> list[VerlKey]:
    """The keys of a `verl:` section. A version's `${...}` may refer to the run's."""
    section = layer.values.get("verl") or {}
    if not isinstance(section, dict):
        raise InvalidValue(f"{layer.place('verl')}: verl must be a mapping of verl's settings.")
    found: dict[str, tuple[Key, Any]] = {}
    for path, value in leaves(section):
        name = ".".join(path).lstrip("+")
        for other in found:
            if f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}."):
                raise Conflict(f"{layer.place('verl', *path)}: verl's {name} is set twice.")
        found[name] = (("verl", *path), value)
    values = {key.name: key.written(key.value) for key in inherited or []}
    values |= {name: value for name, (_, value) in found.items()}
    keys, in_version = [], inherited is not None
    for name, (path, value) in found.items():
        place, line, references = layer.place(*path), layer.lines.get(path, 0), dict[str, str]()
        try:
            if isinstance(value, str) and "${" in value:
                value, references = _resolved(name, values)
        except (OmegaConfBaseException, EnvReferenceError) as error:
            problem = unset_variable(error) or str(error).splitlines()[0].rstrip(".") + "."
            raise InvalidValue(f"{place}: verl's {name}: {problem}") from None
        keys.append(VerlKey(name, value, place, layer.path, line, in_version, references))
    return keys


def _resolved(name: str, values: Json) -> tuple[Any, dict[str, str]]:
    tree, key = nested(values), tuple(name.split("."))
    value = OmegaConf.select(OmegaConf.create(tree), name)
    value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    found = references_at(tree, {key: value}).values()
    return value, {repr(resolve(reference)): reference for reference in found}


def renamed(keys: Sequence[VerlKey]) -> list[Layer]:
    """The keys that are other names for settings. The rest are derived from the result."""
    return [
        key.layer(_in_reach(key, {rule.setting: key.value}))
        for key in keys
        if isinstance(rule := rule_for(key.name), Alias) and key.value is not None
    ]


def translate(
    keys: Sequence[VerlKey], inherited: Sequence[VerlKey], settings: Settings
) -> list[Translated]:
    context = RuleContext({key.name: key.value for key in [*inherited, *keys]}, settings)
    translated = []
    for key in keys:
        try:
            translated.append(Translated(key, _outcome(key, context)))
        except rules.Refusal as hint:
            problem = f"verl's {key.name} is {shown(key.value)}"
            raise InvalidValue(f"{key.place}: {problem}. {hint}") from None
    _refuse_disagreement(translated)
    return translated


def layers_of(translated: Sequence[Translated]) -> list[Layer]:
    return [t.key.layer(t.outcome) for t in translated if isinstance(t.outcome, dict)]


def engine_settings(translated: Sequence[Translated], settings: Settings) -> Json:
    given = {t.outcome.path: t.key.value for t in translated if isinstance(t.outcome, PassThrough)}
    return nested({path: v for path, v in given.items() if not _why_unread(path, settings, True)})


def report(translated: Sequence[Translated], settings: Settings) -> Iterator[str]:
    """A line for each key, on what it does under these settings."""
    for item in translated:
        start, outcome = f"verl's {item.key.name}", item.outcome
        if isinstance(outcome, NoEffect):
            verdict = "changes nothing" if outcome.is_met else "has no effect here"
            yield f"{start} {verdict}: {outcome.reason}."
        elif outcome is not None:
            targets, is_engines = item.targets, isinstance(outcome, PassThrough)
            reasons = {name: _why_unread(name, settings, is_engines) for name in targets}
            if all(reasons.values()):
                yield f"{start} has no effect here: {next(iter(reasons.values()))}."
            elif is_engines:
                yield f"{start} goes to verl's engine."
            else:
                applied = (f"{n} to {shown(v)}" for n, v in targets.items() if not reasons[n])
                yield f"{start} sets {' and '.join(applied)}."
    names = {item.key.name for item in translated}
    if f"{ACTOR}.optim.lr" in names and f"{MODEL}.lora_rank" not in names and settings.model.lora:
        yield (
            "Warning: this run trains an adapter, which needs a far higher learning rate than the "
            f"full weights that verl would train. For those, set {MODEL}.lora_rank to 0."
        )


def _outcome(key: VerlKey, context: RuleContext) -> Outcome | None:
    rule = rule_for(key.name)
    if rule is None or isinstance(rule, NoEffect):
        return rule
    if isinstance(rule, FixedValue):
        return rule.check(key.value)
    if key.value is None and key.name != f"{rules.CORRECTION}.rollout_is":
        return NoEffect("it is null")
    if isinstance(rule, PassThrough):
        rules.checked(key.value, rule.kind)
        return rule
    outcome = {rule.setting: key.value} if isinstance(rule, Alias) else rule(key.value, context)
    return _in_reach(key, outcome) if isinstance(outcome, dict) else outcome


def _in_reach(key: VerlKey, settings: dict[str, Any]) -> dict[str, Any]:
    if not key.in_version:
        return settings
    own = {n: v for n, v in settings.items() if _is_versions_own(n)}
    if not own:
        raise Conflict(
            f"{key.place}: verl's {key.name} sets {next(iter(settings))}, which all versions "
            "share. Move it to the run's `verl` section."
        )
    return own


def _is_versions_own(setting: str) -> bool:
    return setting.partition(".")[0] in OverridableSettings.model_fields


def _refuse_disagreement(translated: Sequence[Translated]) -> None:
    seen: dict[str, tuple[str, Any]] = {}
    for item in translated:
        key = item.key
        for setting, value in item.targets.items():
            other, earlier = seen.setdefault(setting, (key.name, value))
            if earlier != value:
                both = f"verl's {key.name} and {other}"
                raise Conflict(f"{key.place}: {both} give {setting} different values. Remove one.")


def _why_unread(name: str, settings: Settings, is_engines: bool) -> str | None:
    """Why the run's engines would not read this setting of Etude's, or of verl's engine."""
    sampler, trainer = settings.sampler, settings.trainer
    if name == "trainer.batch_tokens":
        has_rows = trainer.name == "verl" and trainer.value_of("batch_rows")
        return "batches have a fixed number of samples" if has_rows else None
    if (is_engines or name.startswith("trainer.")) and trainer.name != "verl":
        return f"the trainer is `{trainer.name}`"
    if name.startswith("ref_") and (settings.model.lora or not settings.algorithm.value_of("kl")):
        return "only KL on full weights needs a reference model"
    is_servers = name.startswith("sampler.") and name != "sampler.name"
    if is_servers and (sampler.name != "vllm" or sampler.value_of("base_url")):
        return "Etude starts no vLLM server for this sampler"
    return None
