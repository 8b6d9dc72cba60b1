"""The settings of the embedded sampler."""

from etude.config.components import SamplerSettings
from etude.config.section import Count, Limit, Positive


class EmbeddedSamplerSettings(SamplerSettings):
    cache_mb: Limit[Positive] = 1024
    batch_tokens: Limit[Count] = 1024
