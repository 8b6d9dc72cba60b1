"""Takes optimizer steps on token samples."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from etude.algorithms.losses import LossInputs, policy_gradient
from etude.config.settings import AlgorithmSettings, ModelSettings, TrainerSettings, TrainSettings
from etude.engines.embedded.memory import TRAINING, naming_limits
from etude.engines.embedded.optimizer import Optimizer
from etude.engines.embedded.scoring import plain_scores, sampled, tree_scores
from etude.engines.embedded.support import why_no_tree
from etude.engines.embedded.tree import pack
from etude.engines.embedded.weights import load_weights
from etude.schema.records import Sample
from etude.schema.version import OPTIMIZER_FILE


class EmbeddedTrainer:
    @naming_limits("training", TRAINING)
    def __init__(
        self,
        model: ModelSettings,
        algorithm: AlgorithmSettings,
        settings: TrainerSettings,
        train: TrainSettings,
        root: Path,
        checkpoint: Path,
    ) -> None:
        self.weights = load_weights(model, root, checkpoint)
        self._algorithm = algorithm
        self._budget = settings.batch_tokens
        self._on_tree = why_no_tree(self.weights.model) is None
        self._scores = tree_scores if self._on_tree else plain_scores
        needs_copy = algorithm.kl > 0 and self.weights.adapter is None
        self._base = load_weights(model, root).model if needs_copy else self.weights.model
        self._optimizer = Optimizer(self.weights.trainable(), train)
        if (checkpoint / OPTIMIZER_FILE).exists():
            self._optimizer.load(checkpoint / OPTIMIZER_FILE)

    @naming_limits("training", TRAINING)
    def step(self, samples: Sequence[Sample], global_step: int) -> dict[str, float]:
        return self.backward(samples) | self._optimizer.step(global_step)

    def backward(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Adds the gradient of the mean loss over all sampled tokens, in micro-batches."""
        all_weights = sampled(samples, "loss_weight")
        means: dict[str, float] = defaultdict(float)
        for indices in self._micro_batches(samples):
            batch = [samples[index] for index in indices]
            base_logprobs = self._base_logprobs(batch) if self._algorithm.kl else None
            logprobs, entropy = self._scores(self.weights.model, batch)
            inputs = LossInputs(
                logprobs=logprobs,
                sampled_logprobs=logprobs.new_tensor(sampled(batch, "logprobs")),
                advantages=logprobs.new_tensor(sampled(batch, "advantages")),
                entropy=entropy if self._algorithm.entropy else entropy.detach(),
                base_logprobs=base_logprobs,
            )
            outputs = policy_gradient(inputs, self._algorithm)
            shares = logprobs.new_tensor(sampled(batch, "loss_weight") / all_weights.sum())
            (shares @ outputs.loss).backward()
            for name, values in {"loss": outputs.loss, **outputs.metrics}.items():
                means[name] += float(shares @ values.detach())
        return {**means, "tokens": len(all_weights)}

    @naming_limits("training", TRAINING)
    @torch.no_grad()
    def score(self, samples: Sequence[Sample]) -> list[list[float]]:
        """The log-probabilities of each sample's sampled tokens, in the order given."""
        scores: list[list[float]] = [[] for _ in samples]
        for indices in self._micro_batches(samples):
            batch = [samples[index] for index in indices]
            logprobs = self._scores(self.weights.model, batch)[0]
            parts = logprobs.split([sum(sample.loss_mask) for sample in batch])
            for index, part in zip(indices, parts, strict=True):
                scores[index] = part.tolist()
        return scores

    def save(self, checkpoint: Path) -> None:
        self.weights.save(checkpoint)
        self._optimizer.save(checkpoint / OPTIMIZER_FILE)

    def _micro_batches(self, samples: Sequence[Sample]) -> Sequence[Sequence[int]]:
        if self._on_tree:
            return pack([sample.input_ids[:-1] for sample in samples], self._budget)
        rows = max(1, self._budget // max((len(s.input_ids) for s in samples), default=1))
        return [range(len(samples))[at : at + rows] for at in range(0, len(samples), rows)]

    @torch.no_grad()
    def _base_logprobs(self, batch: Sequence[Sample]) -> Tensor:
        adapter = self.weights.adapter
        with nullcontext() if adapter is None else adapter.disable_adapter():
            return self._scores(self._base, batch)[0]
