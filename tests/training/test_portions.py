import random
from dataclasses import asdict, replace

import pytest

from etude.algorithms.registry import algorithm_of
from etude.config.components import AlgorithmSettings
from etude.schema.files import read_json, read_jsonl
from etude.schema.tables import CALLS, ROLLOUTS, SAMPLES
from etude.training import samples as adapt
from etude.training.samples import adapt_round
from tests.support.records import adapted, make_call, make_rollout


def saved_round(folder, is_shuffled):
    """Rewards rise with the group, so a part of the round has another top half than the whole."""
    rng = random.Random(0)
    rollouts = [make_rollout(str(n), n // 4 + rng.randrange(2), str(n // 4)) for n in range(40)]
    # The last group is a tie of choices, which is compared with the whole round.
    rollouts[-4:] = [replace(r, reward=9) for r in rollouts[-4:]]
    calls = {
        name: [make_call(name, at, [1, at], [2], forced=[False]) for at in range(rng.randrange(4))]
        for name in map(str, range(40))
    }
    in_file = [call for made in calls.values() for call in made]
    if is_shuffled:
        rng.shuffle(rollouts)
        rng.shuffle(in_file)
    ROLLOUTS.write(folder / "rollouts.parquet", rollouts)
    CALLS.write(folder / "calls.parquet", in_file)
    return rollouts, calls


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("name", ["grpo", "gigpo", "sft", "dpo", "ppo"])
def test_a_round_in_portions_gives_what_it_gives_whole(tmp_path, monkeypatch, name, is_shuffled):
    monkeypatch.setattr(adapt, "_RECORDS", 3)
    rollouts, calls = saved_round(tmp_path, is_shuffled)
    adapt_round(tmp_path, out := tmp_path / "out", algorithm_of(AlgorithmSettings.of(name=name)))
    samples, ledger = adapted(rollouts, calls, name=name)
    assert ledger.trained
    assert list(SAMPLES.read(out / "samples.parquet")) == samples
    assert read_json(out / "ledger.json") == asdict(ledger)
    assert len(read_jsonl(out / "messages.jsonl")) == sum(map(len, calls.values()))


def test_a_portion_is_as_few_whole_groups_as_fill_it(tmp_path, monkeypatch):
    monkeypatch.setattr(adapt, "_RECORDS", 3)
    saved_round(tmp_path, is_shuffled=False)
    groups = [[r.group_id for r in rollouts] for rollouts, _ in adapt.portions(tmp_path)]
    assert groups == [[str(n)] * 4 for n in range(10)]
