"""Checks each engine that the run uses: its interpreter, its devices and its memory."""

import sys
from collections.abc import Iterator
from pathlib import Path

from etude.cli.doctor.findings import Check, checking
from etude.cli.doctor.machine import (
    GIB,
    Inventory,
    check_devices,
    check_versions,
    main_memory,
    take_inventory,
)
from etude.config.settings import ModelSettings, Settings
from etude.engines.base import Backend
from etude.engines.interpreters import interpreter
from etude.engines.sizing import (
    Devices,
    MemoryEstimate,
    ModelShape,
)
from etude.schema.errors import NotEnoughHardware, NotInstalled


class Interpreters:
    """The Pythons that the engines run in. Each is asked once what it has."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._asked: dict[tuple[str, str | None], tuple[Check, Inventory | None]] = {}

    def ask(self, package: str, setting: str | None) -> tuple[Check, Inventory | None]:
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
    backend: Backend,
    run: Settings,
    interpreters: Interpreters,
    shape: ModelShape | None,
    has_tree: bool,
) -> Iterator[Check]:
    if not (needs := backend.requirements(run.runners)):
        return
    check, found = interpreters.ask(needs.package, needs.python)
    yield check
    devices = None
    with checking(f"{needs.label} devices") as check:
        if found is None or found.problems:
            check.say("fix its environment first.", "skip")
        else:
            backend.check_torch(run.model, found.cuda, len(found.gpus))
            devices = check_devices(check, found, run.model.device, needs.devices, needs.hint)
    yield check
    if found and devices:
        with checking(f"{needs.label} loading") as check:
            _check_loading(run.model, needs.package, found, devices)
        yield check
    with checking(f"{needs.label} memory") as check:
        if shape is None or devices is None:
            check.say("this needs the model's shape and the devices.", "skip")
        else:
            estimate = needs.estimate(shape, run, devices)
            if has_tree and estimate.tree_problem:
                check.say(estimate.tree_problem, "FAIL")
            check_memory(check, estimate, devices)
    yield check


def _check_loading(model: ModelSettings, package: str, found: Inventory, devices: Devices) -> None:
    given = model.quantization or {}
    is_bitsandbytes = given.get("load_in_4bit") or given.get("load_in_8bit")
    if is_bitsandbytes and not found.versions.get("bitsandbytes"):
        raise NotInstalled("model.quantization needs bitsandbytes. Install it in this environment.")
    # verl's dry run takes sdpa in its place, and vLLM has its own attention.
    reads_attention = package == "etude" or (package == "verl" and devices.are_gpus)
    has_flash = devices.are_gpus and found.versions.get("flash_attn")
    if reads_attention and model.attention == "flash_attention_2" and not has_flash:
        raise NotInstalled("model.attention needs a GPU and flash-attn. Install it, or use `sdpa`.")


def read_shape(model: ModelSettings, folder: Path) -> ModelShape:
    from etude.engines.embedded.weights import meta_weights, with_new_adapter

    weights = meta_weights(model, folder)
    network, config = weights.model, weights.model.config.get_text_config()
    parameters = sum(parameter.numel() for parameter in network.parameters())
    ends = {network.get_input_embeddings().weight, network.get_output_embeddings().weight}
    trainable = (with_new_adapter(weights, seed=0) if model.lora else weights).trainable()
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or hidden // heads
    intermediate = getattr(config, "intermediate_size", None)
    return ModelShape(
        parameters=parameters,
        in_layers=parameters - sum(weight.numel() for weight in ends),
        trainable=sum(parameter.numel() for parameter in trainable.values()),
        layers=config.num_hidden_layers,
        hidden=hidden,
        intermediate=intermediate if isinstance(intermediate, int) else 4 * hidden,
        key_width=(getattr(config, "num_key_value_heads", None) or heads) * head_size,
        vocabulary=config.vocab_size,
    )


def check_memory(check: Check, estimate: MemoryEstimate, devices: Devices) -> None:
    # On the CPU, all the processes draw on one memory.
    copies = 1 if devices.bytes_each else devices.count
    room = devices.bytes_each * estimate.share if devices.bytes_each else main_memory()
    parts = estimate.fixed | estimate.peak
    total = copies * sum(parts.values())
    terms = " + ".join(f"{name} {copies * size / GIB:.1f}" for name, size in parts.items())
    where = "for each GPU" if devices.bytes_each else "of main memory"
    text = f"about {total / GIB:.1f} of {room / GIB:.1f} GiB {where} ({terms})."
    if copies * sum(estimate.fixed.values()) > room:
        raise NotEnoughHardware(f"{text} {estimate.hint}")
    if total > room:
        check.say(f"{text} Only shorter samples fit. {estimate.hint}", "warn")
    else:
        check.say(text)
