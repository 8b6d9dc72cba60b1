"""The back ends, by the names that `sampler` and `trainer` take."""

from pathlib import Path

from etude.config.components import Registry, SamplerSettings, TrainerSettings
from etude.engines.base import SamplerBackend, TrainerBackend

SAMPLERS = Registry[SamplerBackend](
    embedded="etude.engines.embedded.sampler_backend:EmbeddedSamplerBackend",
    vllm="etude.engines.vllm.backend:VllmBackend",
    openai="etude.engines.openai.backend:OpenAIBackend",
)
TRAINERS = Registry[TrainerBackend](
    embedded="etude.engines.embedded.trainer_backend:EmbeddedTrainerBackend",
    verl="etude.engines.verl.backend:VerlBackend",
)


def sampler_of(settings: SamplerSettings, root: Path = Path()) -> SamplerBackend:
    return SAMPLERS.load(settings.name)(settings, root)


def trainer_of(settings: TrainerSettings, root: Path = Path()) -> TrainerBackend:
    return TRAINERS.load(settings.name)(settings, root)
