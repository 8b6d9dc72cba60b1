"""Which samples each optimizer step trains on."""

import random
from collections import defaultdict

from etude.schema.identity import derive_seed
from etude.schema.records import Sample


def minibatches(samples: list[Sample], count: int, epochs: int, seed: int) -> list[list[Sample]]:
    """Each epoch deals all the groups, whole, into at most `count` steps.

    A group whose advantages are all zero is in none, so it leaves every term of the loss and
    the denominator.
    """
    by_group = defaultdict(list)
    for sample in samples:
        by_group[sample.group_id].append(sample)
    groups = [g for g in by_group.values() if any(not s.advantages or any(s.advantages) for s in g)]
    steps = min(count, len(groups))
    batches = []
    for epoch in range(epochs):
        order = random.Random(derive_seed(seed, epoch)).sample(groups, len(groups))
        batches += [[s for group in order[at::steps] for s in group] for at in range(steps)]
    return batches
