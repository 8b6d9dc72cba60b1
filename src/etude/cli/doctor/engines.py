"""Checks each engine that the run uses: its interpreter, its devices and its memory."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from etude.cli.doctor import memory
from etude.cli.doctor.findings import Check, checking
from etude.cli.doctor.machine import (
    Devices,
    Inventory,
    check_devices,
    check_versions,
    take_inventory,
)
from etude.cli.doctor.memory import Estimate, Shape
from etude.config.compose import Config
from etude.config.settings import ModelSettings, Settings
from etude.engines.interpreters import interpreter
from etude.engines.vllm.devices import visible_gpus
from etude.pipeline.engine_checks import distinct_samplers, training_lines
from etude.schema.errors import NotEnoughHardware, NotInstalled, Unsupported

_HINTS = {
    "etude": "Set model.device to `auto` or `cpu`.",
    "verl": "Lower trainer.devices, or set model.device to `cpu` for a dry run.",
    "vllm": "Lower sampler.replicas or sampler.tensor_parallel, or use `sampler: embedded`.",
}


@dataclass(frozen=True)
class Use:
    """One engine, with the settings of a place that uses it."""

    name: str
    package: Literal["etude", "verl", "vllm"]
    python: str | None
    devices: int | None
    estimate: Callable[[Shape, Settings, Devices], Estimate]
    settings: Settings


def uses(config: Config, model: ModelSettings) -> Iterator[Use]:
    for scope in distinct_samplers(config, "embedded", "vllm"):
        settings = scope.settings.model_copy(update={"model": model})
        if (sampler := settings.sampler).name == "embedded":
            yield Use("embedded sampler", "etude", None, 1, memory.embedded_sampler, settings)
        elif not sampler.base_url:
            # On Ray the other replicas may be on other nodes.
            replicas = 1 if settings.runners.places(sampler) else sampler.replicas
            gpus = replicas * sampler.tensor_parallel
            yield Use("vLLM", "vllm", sampler.python, gpus, memory.vllm_sampler, settings)
    for line in [*training_lines(config, "embedded"), *training_lines(config, "verl")]:
        settings = line.settings.model_copy(update={"model": model})
        if (trainer := settings.trainer).name == "embedded":
            yield Use("embedded trainer", "etude", None, 1, memory.embedded_trainer, settings)
        else:
            yield Use(
                "verl", "verl", trainer.python, trainer.devices, memory.verl_trainer, settings
            )


class Interpreters:
    """Each is asked once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._asked: dict[tuple[str, str | None], tuple[Check, Inventory | None]] = {}

    def ask(
        self, package: Literal["etude", "verl", "vllm"], setting: str | None
    ) -> tuple[Check, Inventory | None]:
        if (package, setting) not in self._asked:
            found = None
            with checking(f"{package} environment") as check:
                python = Path(sys.executable)
                if package != "etude":
                    python = interpreter(package, setting, self._root)
                found = take_inventory(package, python)
                check_versions(check, package, python, found)
            self._asked[package, setting] = check, found
        return self._asked[package, setting]


def check_engine(
    use: Use, interpreters: Interpreters, shape: Shape | None, has_tree: bool
) -> Iterator[Check]:
    check, found = interpreters.ask(use.package, use.python)
    yield check
    model, devices = use.settings.model, None
    with checking(f"{use.name} devices") as check:
        if found is None or found.problems:
            check.say("fix its environment first.", "skip")
        elif use.package == "vllm" and found.cuda and (model.device == "cpu" or not found.gpus):
            raise NotEnoughHardware(
                "this build of vLLM needs a GPU. Give it one, or use `sampler: embedded`."
            )
        elif use.package == "verl" and model.device == "auto" and not found.gpus and visible_gpus():
            raise NotEnoughHardware(
                "this machine has a GPU that verl's torch cannot use. Install a CUDA build of "
                "torch that suits the driver, or set model.device to `cpu` for a dry run."
            )
        else:
            devices = check_devices(check, found, model.device, use.devices, _HINTS[use.package])
    yield check
    if found and devices:
        with checking(f"{use.name} loading") as check:
            _check_loading(use, found, devices)
        yield check
    with checking(f"{use.name} memory") as check:
        if shape is None or devices is None:
            check.say("this needs the model's shape and the devices.", "skip")
        else:
            if has_tree and use.estimate is memory.embedded_sampler:
                _check_cache(check, use.settings, memory.smallest_cache_mb(shape, model, devices))
            memory.check_memory(check, use.estimate(shape, use.settings, devices), devices)
    yield check


def _check_loading(use: Use, found: Inventory, devices: Devices) -> None:
    model = use.settings.model
    given = model.quantization or {}
    is_bitsandbytes = given.get("load_in_4bit") or given.get("load_in_8bit")
    if is_bitsandbytes and not found.versions.get("bitsandbytes"):
        raise NotInstalled("model.quantization needs bitsandbytes. Install it in this environment.")
    # verl's dry run takes sdpa in its place, and vLLM has its own attention.
    reads_attention = use.package == "etude" or (use.package == "verl" and devices.are_gpus)
    has_flash = devices.are_gpus and found.versions.get("flash_attn")
    if reads_attention and model.attention == "flash_attention_2" and not has_flash:
        raise NotInstalled("model.attention needs a GPU and flash-attn. Install it, or use `sdpa`.")
    if use.package == "vllm" and devices.are_gpus and model.lora and model.dtype == "float32":
        raise Unsupported(
            "on a GPU, vLLM runs adapters only in 16 bits. Set model.dtype to `auto`."
        )


def _check_cache(check: Check, settings: Settings, needed_mb: float) -> None:
    if settings.sampler.cache_mb < needed_mb:
        check.say(
            f"sampler.cache_mb does not hold one call of {settings.model.max_model_len} tokens. "
            f"Raise it to {int(needed_mb) + 1} or more, or lower model.max_model_len.",
            "FAIL",
        )
