"""The settings of the vLLM sampler, and the GPUs that they give each replica."""

from typing import Annotated

from pydantic import Field

from etude.config.components import SamplerSettings
from etude.config.endpoint import EndpointSettings
from etude.config.section import Count, Limit
from etude.config.settings import ModelSettings
from etude.engines.devices import first_gpu, visible_gpus
from etude.schema.errors import NotEnoughHardware


class VllmSettings(SamplerSettings, EndpointSettings):
    """vLLM servers that Etude starts; or with `base_url`, one that is running."""

    name: str = "vllm"
    python: Limit[str | None] = None
    tensor_parallel: Limit[Count] = 1
    gpu_memory_utilization: Limit[Annotated[float, Field(gt=0, le=1)]] = 0.85
    args: list[str] = Field([])


def share_gpus(model: ModelSettings, sampler: VllmSettings) -> list[list[str]]:
    """Each replica's own GPUs; none for any of them on CPU."""
    gpus = [] if model.device == "cpu" else visible_gpus()
    if not gpus and not model.device.startswith("cuda"):
        return [[] for _ in range(sampler.replicas)]
    gpus, each = gpus[first_gpu(model.device) :], sampler.tensor_parallel
    if len(gpus) < sampler.replicas * each:
        raise NotEnoughHardware(
            f"sampler.replicas ({sampler.replicas}) times sampler.tensor_parallel ({each}) is more "
            f"than the {len(gpus)} GPUs visible to model.device ({model.device}). Lower them, or "
            "check CUDA_VISIBLE_DEVICES."
        )
    return [gpus[number * each :][:each] for number in range(sampler.replicas)]
