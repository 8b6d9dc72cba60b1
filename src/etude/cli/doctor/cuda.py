"""Checks a build of torch against the NVIDIA driver and the cards."""

import re

from etude.cli.doctor.findings import Check
from etude.schema.errors import NotInstalled

# The oldest Linux driver that runs each major version of CUDA, by NVIDIA's release notes.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)([a-z]?)")


def check_driver(check: Check, package: str, cuda: str, driver: str | None) -> None:
    """`cuda` is the version that torch was built for, and `driver` the newest that it may be."""
    built = _parts(cuda)
    series = _FIRST_DRIVER.get(built[0])
    newer = f"NVIDIA driver {series} or later" if series else f"an NVIDIA driver for CUDA {cuda}"
    if driver is None:
        raise NotInstalled(
            f"its torch is built for CUDA {cuda}, and finds no driver (libcuda.so.1). Install "
            f"{newer}, or start the container with the GPUs."
        )
    facts = f"its torch is built for CUDA {cuda}, and the driver supports CUDA {driver}."
    supported = _parts(driver)
    if supported[0] < built[0]:
        raise NotInstalled(
            f"{facts} Install {newer}, or in this environment {_builds(package)} for CUDA "
            f"{supported[0]}."
        )
    if supported < built and package == "vllm":
        check.say(
            f"{facts} That runs compiled kernels, but not those that vLLM brings as PTX. If it "
            f"says `unsupported toolchain`, install a driver for CUDA {cuda}.",
            "warn",
        )
    else:
        check.say(facts)


def check_kernels(package: str, architectures: list[str], capabilities: list[int]) -> None:
    """Raises unless torch's `architectures`, such as sm_90, cover each card's capability."""
    built = [found.groups() for name in architectures if (found := _ARCHITECTURE.fullmatch(name))]
    for card in capabilities if built else []:
        if not any(_runs_on(card, kind, int(code), suffix) for kind, code, suffix in built):
            age = "an older" if card < min(int(code) for _, code, _ in built) else "a newer"
            raise NotInstalled(
                f"its torch has kernels for {', '.join(architectures)}, and none runs on a card of "
                f"compute capability {card / 10}. Install in this environment {_builds(package)} "
                f"for {age} CUDA, with sm_{card}."
            )


def _runs_on(card: int, kind: str, code: int, suffix: str) -> bool:
    if suffix == "a":
        return card == code
    # The driver compiles PTX for any later card. A binary runs only within its major version.
    is_ptx = kind == "compute" and not suffix
    return card >= code and (is_ptx or card // 10 == code // 10)


def _builds(package: str) -> str:
    return "builds of vLLM and torch" if package == "vllm" else "a build of torch"


def _parts(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
