"""Etude's optimizer steps, on the job's episodes or else on its project's samples."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from sides import Json, be_side

from etude.config.components import AlgorithmSettings
from etude.config.plans import TrainPlan
from etude.engines.embedded.trainer import EmbeddedTrainer
from etude.engines.embedded.tree import TokenTree
from etude.schema.layout import SAMPLES_FILE, Project
from etude.schema.records import Sample
from etude.schema.tables import SAMPLES
from etude.training.learner import minibatches

SQUARE = 2048


def train(job: Json) -> Json:
    project = Project(Path(job["project"]))
    plan = TrainPlan.read(project.plan("train", "v1"))
    if "episodes" in job:
        # Imitation, whose loss the stock side has in one line.
        algorithm, steps = AlgorithmSettings.of(name="sft"), [[*map(_sample, job["episodes"])]]
    else:
        samples = list(SAMPLES.read(project.samples("v1") / SAMPLES_FILE))
        algorithm, steps = plan.algorithm, minibatches(samples, plan.train.minibatches, 1, 0)
    settings = (plan.model, algorithm, plan.trainer, plan.train)
    trainer = EmbeddedTrainer(*settings, project.root, project.checkpoint("v0"))
    trainer.backward(steps[0][:2])
    trainer.weights.model.zero_grad()
    seconds, rates = 0.0, [_matmul_rate()]
    for number, samples in enumerate(steps, 1):
        began = time.perf_counter()
        metrics = trainer.step(samples, number)
        seconds += time.perf_counter() - began
        rates.append(_matmul_rate())
    return {key: metrics[key] for key in ("loss", "grad_norm", "tokens")} | {
        "seconds": seconds,
        "flops": float(sum(_flops(trainer.weights.model, samples) for samples in steps)),
        "matmul_rate": median(rates),
        "threads": torch.get_num_threads(),
    }


def _sample(episode: Json) -> Sample:
    ids, ones = episode["ids"], [1.0] * len(episode["ids"])
    mask = [any(start <= at < end for start, end in episode["replies"]) for at in range(len(ids))]
    name = str(hash(tuple(ids)))
    return Sample(name, name, "group", ids, mask, ones, temperature=ones, top_p=ones)


def _matmul_rate() -> float:
    """That of the faster library, on matrices large enough to reach its peak."""
    square = torch.randn(SQUARE, SQUARE)

    def seconds(multiply: Any) -> float:
        began = time.perf_counter()
        multiply(square, square)
        return time.perf_counter() - began

    libraries = [torch.mm, _onednn] if torch.backends.mkldnn.is_available() else [torch.mm]
    return 2 * SQUARE**3 / min(median(seconds(m) for _ in range(3)) for m in libraries)


def _onednn(left: torch.Tensor, right: torch.Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def _flops(model: Any, samples: list[Sample]) -> int:
    """The least that is needed: each distinct token once, and no gradient for frozen weights."""
    tree, ancestors, choosers = TokenTree(), 0, set()
    for sample in samples:
        branch = tree.extend(sample.input_ids[:-1])
        ancestors += sum(range(branch.start + 1, len(branch.path) + 1))
        choosers.update(branch.path[sample.loss_mask[1:]].tolist())
    matrices = [weight for weight in model.base_model.layers.parameters() if weight.dim() == 2]
    per_token = sum(weight.numel() * (6 if weight.requires_grad else 4) for weight in matrices)
    per_ancestor = 12 * model.config.hidden_size * model.config.num_hidden_layers
    per_choice = 4 * model.get_output_embeddings().weight.numel()
    return len(tree) * per_token + ancestors * per_ancestor + len(choosers) * per_choice


if __name__ == "__main__":
    be_side(train)
