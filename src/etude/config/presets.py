"""Named presets in conf/<group>/<name>.yaml."""

from dataclasses import replace
from pathlib import Path

from etude.config.layers import Layer, read_layer
from etude.schema.errors import InputError, suggest

DEFAULTS = {
    "task": "calculator",
    "model": "smollm2-135m",
    "algorithm": "grpo",
    "sampler": "embedded",
    "trainer": "embedded",
    "runners": "local",
}
# A group that holds one of these keys says all that it needs, and starts from no preset.
_DEFINING_KEYS = {"task": ["agent", "command"], "model": ["path"]}
# A preset may bring defaults for these sections; its other keys belong to its own group.
_SECTIONS = ("data", "collect", "train", "evaluate", "resources")


def expand(layer: Layer, root: Path, *, with_defaults: bool) -> tuple[list[Layer], Layer]:
    """The presets that `layer` picks, and `layer` with only its own overrides left."""
    presets = []
    overrides = dict(layer.values)
    for group, default in DEFAULTS.items():
        choice, defining = overrides.get(group), _DEFINING_KEYS.get(group, [])
        if choice is None:
            choice = {}
        elif isinstance(choice, str):
            choice = _interpret(group, choice, root)
        elif not isinstance(choice, dict):
            raise InputError(f"{layer.place(group)}: {group} must be a preset's name or a mapping.")
        elif choice and defining and not {"preset", *defining} & {*choice}:
            # `dvc exp run -S +model.x=1` replaces the preset's name; a default would hide that.
            raise InputError(
                f"{layer.place(group)}: {group} needs `preset` or `{defining[0]}`, as in "
                f"`{group}: {{preset: {default}, ...}}`."
            )
        overrides[group] = {key: value for key, value in choice.items() if key != "preset"}
        needs_default = with_defaults and not {*defining} & {*choice}
        if name := choice.get("preset", default if needs_default else None):
            presets.append(_read_preset(root, group, str(name), layer.place(group)))
    return presets, replace(layer, values=overrides)


def _interpret(group: str, name: str, root: Path) -> dict[str, str]:
    is_preset = name in _files(root, group)
    if group == "model" and not is_preset and ("/" in name or (root / name).is_dir()):
        return {"path": name}
    return {"preset": name}


def _files(root: Path, group: str) -> dict[str, Path]:
    """The project's presets, over those that come with Etude."""
    folders = (_bundled(), root / "conf")
    return {path.stem: path for folder in folders for path in (folder / group).glob("*.yaml")}


def _bundled() -> Path:
    in_wheel = Path(__file__).with_name("bundled")
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[3] / "conf"


def _read_preset(root: Path, group: str, name: str, place: str) -> Layer:
    names = _files(root, group)
    if name not in names:
        others = " A model may also be a hub id (owner/name) or a folder." * (group == "model")
        raise InputError(
            f"{place}: no {group} named '{name}' in conf/{group}/. {suggest(name, names)}{others}"
        )
    preset = read_layer(names[name])
    sections = {key: value for key, value in preset.values.items() if key in _SECTIONS}
    own = {key: value for key, value in preset.values.items() if key not in _SECTIONS}
    lines = {
        key if key[0] in _SECTIONS else (group, *key): line for key, line in preset.lines.items()
    }
    return Layer(preset.path, {group: own, **sections}, lines)
