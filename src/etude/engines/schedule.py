"""What every trainer does alike at an optimizer step."""

from etude.config.settings import TrainSettings
from etude.schema.errors import Diverged, EtudeError


def learning_rate(settings: TrainSettings, global_step: int) -> float:
    """Steps count from 1."""
    return settings.lr * min(1.0, global_step / (settings.warmup_steps + 1))


def not_finite(global_step: int) -> EtudeError:
    return Diverged(
        f"the gradient of step {global_step} is not finite, so it was not applied. "
        "Try a lower train.lr."
    )
