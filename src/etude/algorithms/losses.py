"""What a loss takes and gives, token by token, and the losses that algorithms share."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.config.references import resolve_function
from etude.schema.errors import InvalidCode
from etude.schema.records import Sample

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LossInputs:
    """A loss's inputs, with one entry for each trained token."""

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
    """The loss and the metrics of each trained token. The trainer takes the weighted means."""

    loss: Tensor
    metrics: dict[str, Tensor]


def gather_inputs(
    samples: Sequence[Sample],
    logprobs: Tensor,
    entropy: Tensor,
    base_logprobs: Tensor | None = None,
    values: Tensor | None = None,
) -> LossInputs:
    """A loss's inputs, from the model's tensors for the samples' trained tokens in order."""

    def column(name: str) -> Tensor | None:
        found = [value for s in samples for value in s.at_sampled(getattr(s, name))]
        return logprobs.new_tensor(found) if len(found) == len(logprobs) else None

    sampled, advantages = column("logprobs"), column("advantages")
    inputs = LossInputs(
        logprobs=logprobs,
        sampled_logprobs=logprobs.detach() if sampled is None else sampled,
        advantages=logprobs.new_ones(len(logprobs)) if advantages is None else advantages,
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
        pairs=logprobs.long().new_tensor([numbers[s.pair_id] for s in owners]),
        sides=logprobs.new_tensor([1 if s.is_chosen else -1 for s in owners]),
    )


def supervised(inputs: LossInputs) -> LossOutputs:
    """The negative log-likelihood, weighted by the advantages if there are any."""
    return LossOutputs(-inputs.advantages * inputs.logprobs, {"entropy": inputs.entropy})


def check_users_loss(reference: str, root: Path) -> None:
    try:
        inspect.signature(resolve_function(reference, root)).bind("inputs")
    except TypeError:
        raise InvalidCode(f"{reference} must take one argument, `inputs`.") from None


def users_loss(reference: str, root: Path, inputs: LossInputs) -> LossOutputs:
    from torch import Tensor

    given = resolve_function(reference, root)(inputs)
    parts: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {"loss": given}
    fits = all(isinstance(p, Tensor) and p.shape == inputs.logprobs.shape for p in parts.values())
    if not (fits and "loss" in parts and parts["loss"].requires_grad):
        raise InvalidCode(
            f"{reference} must return a tensor with the loss of each token, computed from "
            '`inputs.logprobs` and of its shape; or a dict of that, as "loss", and metrics of the '
            "same shape. Etude takes the mean."
        )
    loss = parts.pop("loss")
    return LossOutputs(loss, {str(key): metric.float() for key, metric in parts.items()})
