"""Token trees as verl's micro-batches, so that its ranks too compute a shared prefix once."""

from collections.abc import Sequence
from typing import Any

import torch

from etude.engines.embedded.attention import TreePass, why_tree_unsupported
from etude.engines.embedded.scoring import tree_of
from etude.engines.embedded.tree import count_nodes, pack
from etude.engines.embedded.weights import read_config, tiny_random_model
from etude.engines.verl.job import VerlJob
from etude.schema.records import Sample

# The share of the tokens that trees may keep. FlashAttention is faster for each, and SDPA is not.
_AGAINST_FLASH, _AGAINST_MASK = 1 / 3, 0.9


def can_use_trees(job: VerlJob) -> bool:
    """By a miniature, since a pass that fails would leave FSDP's layers gathered."""
    if job.trainer.batch_rows or not job.trainer.remove_padding:
        return False
    try:
        return why_tree_unsupported(tiny_random_model(read_config(job.base))) is None
    except Exception:  # not every architecture can be shrunk
        return False


def plan_trees(samples: Sequence[Sample], budget: int, has_flash: bool) -> list[list[int]] | None:
    """Each pass's samples, or None if rows are as fast. All ranks agree, and have as many."""
    sequences = [sample.input_ids[:-1] for sample in samples]
    trees: list[list[int]] = []
    for relatives in pack(sequences, budget):
        room = 0
        # Each sampled token has logits of its own, even on a shared node.
        for number in relatives:
            if (sampled := sum(samples[number].loss_mask)) > room or number == relatives[0]:
                trees.append([])
                room = budget
            trees[-1].append(number)
            room -= sampled
    nodes = sum(count_nodes([sequences[number] for number in tree]) for tree in trees)
    sizes = torch.tensor([len(trees), nodes, sum(map(len, sequences))])
    torch.distributed.all_reduce(sizes, torch.distributed.ReduceOp.MAX)
    passes, nodes, tokens = sizes.tolist()
    if nodes > tokens * (_AGAINST_FLASH if has_flash else _AGAINST_MASK):
        return None
    return trees + [[] for _ in range(passes - len(trees))]


def tree_inputs(samples: Sequence[Sample], device: torch.device) -> dict[str, Any]:
    """A model's inputs for one tree, with logits before each sampled token."""
    branches, nodes = tree_of(samples)
    wanted = torch.from_numpy(nodes).to(device)
    return TreePass(branches, device).model_inputs | {"logits_to_keep": wanted}
