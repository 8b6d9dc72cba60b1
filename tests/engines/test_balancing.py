import random

import pytest

from etude.engines.verl.trainer import balance_batch


@pytest.mark.parametrize("seed", range(20))
def test_every_sample_goes_to_one_rank_and_all_ranks_have_as_many_rows(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(2, 99) for _ in range(rng.randint(1, 30))]
    ranks, multiple = rng.randint(1, 8), rng.randint(1, 3)
    shares = balance_batch(lengths, ranks, multiple)
    dealt = [index for share in shares for index in share if index is not None]
    assert sorted(dealt) == list(range(len(lengths)))
    [rows] = {len(share) for share in shares}
    assert (len(shares), rows % multiple) == (ranks, 0)
    assert rows * ranks - len(lengths) < ranks * multiple
