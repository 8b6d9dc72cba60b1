import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude.engines.embedded.block_attention import make_blocks
from etude.engines.embedded.tree import PrefixCache, TokenTree, pack, pack_whole

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=9)


def random_sequences(seed, count=40, longest=30):
    rng = random.Random(seed)
    return [rng.choices(range(2), k=rng.randint(1, longest)) for _ in range(count)]


def prefixes(sequences):
    return {tuple(s[:end]) for s in sequences for end in range(1, len(s) + 1)}


@pytest.mark.parametrize("seed", range(5))
def test_each_token_sees_exactly_its_ancestors(seed):
    sequences, tree = random_sequences(seed), TokenTree()
    branches = [tree.extend(sequence) for sequence in sequences]
    assert len(tree) == len(prefixes(sequences))
    ancestors = {b.path[at]: set(b.path[: at + 1]) for b in branches for at in range(len(b.path))}
    seen = [
        set(torch.arange(len(tree))[block.keys][row == 0].tolist())
        for block in make_blocks(branches, torch.device("cpu"))
        for row in block.options(torch.zeros(()), 1.0, None)["attn_mask"]
    ]
    assert seen == [ancestors[node] for node in range(len(tree))]


def test_stored_masks_grow_with_the_tokens_and_not_their_square():
    def mask_size(length):
        blocks = make_blocks([TokenTree().extend([0] * length)], torch.device("cpu"))
        return sum(block.is_hidden.numel() for block in blocks)

    assert mask_size(8192) == 8 * mask_size(1024)


@pytest.mark.parametrize("seed", range(5))
def test_packs_hold_every_sequence_once_within_the_budget(seed):
    sequences = random_sequences(seed)
    packs = pack(sequences, budget=50)
    assert sorted(index for indices in packs for index in indices) == list(range(len(sequences)))
    assert max(len(prefixes([sequences[i] for i in indices])) for indices in packs) <= 50
    assert len(pack(sequences, budget=len(prefixes(sequences)))) == 1


@given(st.lists(SEQUENCES, min_size=1, max_size=4), st.integers(1, 40))
def test_only_what_cannot_be_parted_passes_any_budget(units, budget):
    sequences = [sequence for unit in units for sequence in unit]
    alone = [[sequence] for sequence in sequences]
    for parts, packs in ((alone, pack(sequences, budget)), (units, pack_whole(units, budget))):
        assert sorted(index for indices in packs for index in indices) == [*range(len(parts))]
        for indices in packs:
            size = len(prefixes([sequence for index in indices for sequence in parts[index]]))
            assert size <= max(budget, *(len(prefixes(parts[index])) for index in indices))


@pytest.mark.parametrize("seed", range(5))
def test_the_cache_keeps_to_its_budget_and_never_confuses_prefixes(seed):
    rng, cache = random.Random(seed), PrefixCache(capacity=40)
    contents, held = {}, []
    for sequence in random_sequences(seed, count=400, longest=12):
        while held and (cache.room_after(sequence) < 0 or rng.random() < 0.3):
            cache.release(held.pop(rng.randrange(len(held)))[1])
        branch = cache.hold(sequence)
        contents |= {
            branch.path[at]: sequence[: at + 1] for at in range(branch.start, len(sequence))
        }
        held.append((sequence, branch.path))
        assert len(cache) <= 40
        for tokens, path in held:
            assert [contents[node] for node in path] == [tokens[: n + 1] for n in range(len(path))]


def test_the_least_recently_used_prefix_leaves_first():
    cache = PrefixCache(capacity=8)
    for tokens in ([1] * 4, [2] * 4, [1] * 4, [3] * 4):
        cache.release(cache.hold(tokens).path)
    assert cache.hold([1] * 4).tokens == []
    assert cache.hold([2] * 4).tokens == [2] * 4
