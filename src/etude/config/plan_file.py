"""How a stage's settings are saved, and which of them its result depends on."""

from pathlib import Path
from typing import Any, Self

from etude.config.section import Section
from etude.config.settings import SamplerSettings, TrainerSettings
from etude.schema.files import read_json, write_json
from etude.schema.identity import digest

# Settings for how the work gets done. A stage reads them from a file that is no dependency, so
# that fixing a timeout or a memory limit in the ninth version does not redo the first eight.
_CONNECTION = {"api_key", "max_retries", "timeout_seconds"}
LIMITS: dict[str, Any] = {
    "task": {"max_error_rate"},
    "sampler": set(SamplerSettings.model_fields) - {"name", "base_url", "model", "args"},
    "auxiliary_models": {"__all__": _CONNECTION},
    "trainer": set(TrainerSettings.model_fields) - {"name"},
    "train": {"max_logprob_gap"},
    "runners": True,
    "gate": {"on_promote", "webhook"},
}
_LIMITS: dict[str, Any] = LIMITS | {
    "later_rounds": LIMITS,
    "evaluation": LIMITS,
    "baseline": _CONNECTION,
    # Only tried, so that adding a version with a teacher does not make v0 again.
    "advisers": True,
    "sent": True,
    **dict.fromkeys(["endpoint", "embedded_sampler"], LIMITS["sampler"]),
    **{name: {"__all__": LIMITS["sampler"]} for name in ("training_endpoints", "vllm_servers")},
}


class Plan(Section):
    hashes: dict[str, str]  # of the code and data that the stage uses

    def write(self, path: Path) -> list[Path]:
        write_json(path, self.model_dump(exclude=_LIMITS))
        write_json(_full_file(path), self.model_dump())
        return [path, _full_file(path)]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate(read_json(_full_file(path)))

    @property
    def key(self) -> str:
        return digest(self.model_dump(exclude=_LIMITS))


def _full_file(path: Path) -> Path:
    return path.with_suffix(".full.json")
