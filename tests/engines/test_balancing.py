import random

import pytest

from etude.engines.verl.trainer import balance_batch


@pytest.mark.parametrize("seed", range(20))
def test_every_sample_goes_to_one_rank_and_all_ranks_have_as_many_rows(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(2, 99) for _ in range(rng.randint(1, 30))]
    ranks, multiple = rng.randint(1, 8), rng.randint(1, 3)
    shares = balance_batch([rng.choices([0, 1], k=length) for length in lengths], ranks, multiple)
    dealt = [index for share in shares for index in share if index is not None]
    assert sorted(dealt) == list(range(len(lengths)))
    [rows] = {len(share) for share in shares}
    assert (len(shares), rows % multiple) == (ranks, 0)
    assert rows * ranks - len(lengths) < ranks * multiple


def test_a_group_stays_on_one_rank_and_the_ranks_get_about_as_many_tokens():
    rng = random.Random(0)
    sequences = [[group] * 50 + [99] * rng.randint(1, 99) for group in range(32) for _ in range(8)]
    rng.shuffle(sequences)
    shares = [[sequences[index] for index in share] for share in balance_batch(sequences, 8)]
    assert [len({sequence[0] for sequence in share}) for share in shares] == [4] * 8
    tokens = [sum(map(len, share)) for share in shares]
    assert max(tokens) < 1.1 * min(tokens)
