"""The losses, token by token."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etude.config.algorithm import AlgorithmSettings
from etude.config.references import resolve_function
from etude.schema.errors import InvalidCode
from etude.schema.records import Sample


@dataclass(frozen=True)
class LossInputs:
    """One entry for each trained token."""

    logprobs: Tensor
    sampled_logprobs: Tensor  # for DPO, the reference's
    advantages: Tensor
    entropy: Tensor
    base_logprobs: Tensor | None = None
    # PPO's.
    values: Tensor | None = None
    first_values: Tensor | None = None
    returns: Tensor | None = None
    # DPO's: the number of the token's pair, and 1 on its chosen side or -1 on the other.
    pairs: Tensor | None = None
    sides: Tensor | None = None


@dataclass(frozen=True)
class LossOutputs:
    """One entry for each trained token. The trainer takes the weighted means."""

    loss: Tensor
    metrics: dict[str, Tensor]


Loss = Callable[[LossInputs], LossOutputs]


def loss_of(settings: AlgorithmSettings, root: Path, *, has_whole_pairs: bool = True) -> Loss:
    if settings.name == "dpo" and has_whole_pairs:
        return partial(preference, settings=settings)
    loss: Loss = supervised
    if settings.is_policy_gradient:
        loss = partial(policy_gradient, settings=settings)
    if settings.loss:
        loss = partial(_users_own, settings.loss, resolve_function(settings.loss, root), loss)
    return partial(_with_value_loss, loss, settings) if settings.name == "ppo" else loss


def gather_inputs(
    samples: Sequence[Sample],
    logprobs: Tensor,
    entropy: Tensor,
    base_logprobs: Tensor | None = None,
    values: Tensor | None = None,
) -> LossInputs:
    """The tensors are the model's, for the samples' trained tokens in order."""

    def column(name: str) -> Tensor | None:
        found = [value for s in samples for value in s.at_sampled(getattr(s, name))]
        return logprobs.new_tensor(found) if len(found) == len(logprobs) else None

    sampled, advantages = column("logprobs"), column("advantages")
    inputs = LossInputs(
        logprobs=logprobs,
        sampled_logprobs=logprobs.detach() if sampled is None else sampled,
        advantages=torch.ones_like(logprobs) if advantages is None else advantages,
        entropy=entropy,
        base_logprobs=base_logprobs,
        values=values,
        first_values=column("values"),
        returns=column("returns"),
    )
    if not all(sample.pair_id for sample in samples):
        return inputs
    numbers = {name: at for at, name in enumerate(dict.fromkeys(s.pair_id for s in samples))}
    owners = [sample for sample in samples for _ in range(sum(sample.loss_mask))]
    return replace(
        inputs,
        pairs=torch.tensor([numbers[s.pair_id] for s in owners], device=logprobs.device),
        sides=logprobs.new_tensor([1 if s.is_chosen else -1 for s in owners]),
    )


def policy_gradient(inputs: LossInputs, settings: AlgorithmSettings) -> LossOutputs:
    log_ratio = inputs.logprobs - inputs.sampled_logprobs
    ratio = log_ratio.exp()
    gain = ratio * inputs.advantages
    clipped_gain = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * inputs.advantages
    objective = torch.minimum(gain, clipped_gain)
    metrics = {
        "entropy": inputs.entropy,
        "clip_fraction": (clipped_gain < gain).float(),
        "logprob_gap": log_ratio.abs(),
        # The k3 estimate of the KL from the policy that sampled, which needs no other model.
        "approx_kl": log_ratio.expm1() - log_ratio,
    }
    if settings.name == "empo2":
        is_unlikely = inputs.logprobs.exp() < settings.min_probability
        objective, metrics["masked_fraction"] = objective * ~is_unlikely, is_unlikely.float()
    loss = -objective - settings.entropy * inputs.entropy
    if inputs.base_logprobs is not None:
        # The k3 estimator, which is never negative.
        log_base_ratio = inputs.base_logprobs - inputs.logprobs
        metrics["kl"] = log_base_ratio.exp() - log_base_ratio - 1
        loss = loss + settings.kl * metrics["kl"]
    return LossOutputs(loss, metrics)


def supervised(inputs: LossInputs) -> LossOutputs:
    return LossOutputs(-inputs.advantages * inputs.logprobs, {"entropy": inputs.entropy})


def preference(inputs: LossInputs, settings: AlgorithmSettings) -> LossOutputs:
    """Each token has its pair's loss, and a pair's tokens weigh 1 together."""
    assert inputs.pairs is not None and inputs.sides is not None
    gains = settings.beta * inputs.sides * (inputs.logprobs - inputs.sampled_logprobs)
    # A product, since index_add sums in no fixed order on a GPU.
    members = torch.nn.functional.one_hot(inputs.pairs).to(gains.dtype)
    margin = members @ (gains @ members)
    metrics = {"pair_margin": margin, "pair_accuracy": (margin > 0).float()}
    return LossOutputs(
        torch.nn.functional.softplus(-margin), {"entropy": inputs.entropy, **metrics}
    )


def _with_value_loss(loss: Loss, settings: AlgorithmSettings, inputs: LossInputs) -> LossOutputs:
    values, first, returns = inputs.values, inputs.first_values, inputs.returns
    assert values is not None and first is not None and returns is not None
    clipped = values.clamp(first - settings.value_clip, first + settings.value_clip)
    error = torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2
    policy = loss(inputs)
    metrics = policy.metrics | {"value": values, "value_loss": error}
    return LossOutputs(policy.loss + settings.value_weight * error, metrics)


def _users_own(
    name: str, function: Callable[[LossInputs], object], usual: Loss, inputs: LossInputs
) -> LossOutputs:
    given = function(inputs)
    parts: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {"loss": given}
    fits = all(isinstance(p, Tensor) and p.shape == inputs.logprobs.shape for p in parts.values())
    if not (fits and "loss" in parts and parts["loss"].requires_grad):
        raise InvalidCode(
            f"{name} must return a tensor with the loss of each token, computed from "
            '`inputs.logprobs` and of its shape; or a dict of that, as "loss", and metrics of the '
            "same shape. Etude takes the mean."
        )
    loss = parts.pop("loss")
    own = {str(key): metric.float() for key, metric in parts.items()}
    return LossOutputs(loss, own | usual(inputs).metrics)
