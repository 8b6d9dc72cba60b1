"""The losses, token by token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from etude.config.settings import AlgorithmSettings


@dataclass(frozen=True)
class LossInputs:
    """One entry for each sampled token."""

    logprobs: Tensor
    sampled_logprobs: Tensor
    advantages: Tensor
    entropy: Tensor
    base_logprobs: Tensor | None = None


@dataclass(frozen=True)
class LossOutputs:
    """One entry for each sampled token. The trainer takes the weighted means."""

    loss: Tensor
    metrics: dict[str, Tensor]


def policy_gradient(inputs: LossInputs, settings: AlgorithmSettings) -> LossOutputs:
    log_ratio = inputs.logprobs - inputs.sampled_logprobs
    ratio = log_ratio.exp()
    gain = ratio * inputs.advantages
    clipped_gain = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * inputs.advantages
    loss = -torch.minimum(gain, clipped_gain) - settings.entropy * inputs.entropy
    metrics = {
        "entropy": inputs.entropy,
        "clip_fraction": (clipped_gain < gain).float(),
        "logprob_gap": log_ratio.abs(),
        # The k3 estimate of the KL from the policy that sampled, which needs no other model.
        "approx_kl": log_ratio.expm1() - log_ratio,
    }
    if inputs.base_logprobs is not None:
        # The k3 estimator, which is never negative.
        log_base_ratio = inputs.base_logprobs - inputs.logprobs
        metrics["kl"] = log_base_ratio.exp() - log_base_ratio - 1
        loss = loss + settings.kl * metrics["kl"]
    return LossOutputs(loss, metrics)


def supervised(inputs: LossInputs, settings: AlgorithmSettings) -> LossOutputs:
    return LossOutputs(-inputs.logprobs, {"entropy": inputs.entropy})
