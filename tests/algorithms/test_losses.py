"""SFT, DPO, PPO and the user's own loss, against TRL and the plain computation."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from etude.algorithms.ppo import with_advantages
from etude.algorithms.registry import algorithm_of
from etude.config.components import AlgorithmSettings, TrainerSettings
from etude.config.settings import ModelSettings, TrainSettings
from etude.engines.embedded.trainer import EmbeddedTrainer
from etude.schema.errors import InvalidCode
from tests.engines.test_gradients import moved_checkpoint, random_episodes
from tests.support.records import adapted, make_call, make_rollout
from tests.support.reference import reply_logprobs, stock_model

CASES = pytest.mark.parametrize(
    ("architecture", "budget"), [("llama", 1000), ("llama", 1), ("lfm2", 40)]
)


@pytest.fixture
def make_trainer(tiny_model, tmp_path):
    def make(architecture="llama", budget=1000, root=Path(), **algorithm):
        model = ModelSettings(path=str(tiny_model(architecture)), lora=None, device="cpu")
        if not (checkpoint := tmp_path / "start").exists():
            moved_checkpoint(model, checkpoint)
        settings = AlgorithmSettings.of(**algorithm), TrainerSettings.of(batch_tokens=budget)
        trainer = EmbeddedTrainer(model, *settings, TrainSettings(), root, checkpoint)
        return trainer, stock_model(model.path, checkpoint)

    return make


def round_from(model, **algorithm):
    """Rollouts of several turns, some of which edit their history."""
    episodes = list(random_episodes(rng := random.Random(7), model))
    rollouts = [replace(rollout, reward=rng.random()) for rollout, _, _ in episodes]
    calls = {rollout.rollout_id: made for rollout, made, _ in episodes}
    return calls, adapted(rollouts, calls, **algorithm)[0]


def with_reference(samples, model):
    def scores(sample):
        logprobs = reply_logprobs(model, sample.input_ids[:1], sample.input_ids[1:]).tolist()
        return sample.spread(sample.at_sampled([0.0, *logprobs]))

    return [replace(sample, logprobs=scores(sample)) for sample in samples]


def assert_same(trainer, samples, plain, loss):
    loss.backward()
    metrics = trainer.backward(samples)
    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-2
    actual = {name: parameter.grad for name, parameter in trainer.weights.trainable().items()}
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    return metrics


@CASES
def test_sft_is_transformers_own_loss_on_the_replies(make_trainer, architecture, budget):
    trainer, plain = make_trainer(architecture, budget, name="sft")
    calls, samples = round_from(plain, name="sft")
    chosen = [call for name in {s.rollout_id for s in samples} for call in calls[name]]
    loss = sum(
        len(call.completion_ids)
        * plain(
            torch.tensor([call.prompt_ids + call.completion_ids]),
            labels=torch.tensor([[-100] * len(call.prompt_ids) + call.completion_ids]),
        ).loss
        for call in chosen
    ) / sum(len(call.completion_ids) for call in chosen)
    assert assert_same(trainer, samples, plain, loss)["loss"] == pytest.approx(loss.item())


def test_dpo_is_trls(make_trainer, tiny_model, tmp_path):
    trainer, plain = make_trainer(name="dpo", beta=0.3)
    rows = [("one q", "77", "x"), ("one q", "no way", "now"), ("a longer question", "9", "yes 1")]
    table = Dataset.from_list(
        [dict(zip(("prompt", "chosen", "rejected"), r, strict=True)) for r in rows]
    )
    options = {"beta": 0.3, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    theirs = DPOTrainer(
        plain,
        reference := stock_model(tiny_model()),
        DPOConfig(str(tmp_path / "trl"), report_to=[], **options),
        train_dataset=table,
        processing_class=AutoTokenizer.from_pretrained(tiny_model()),
    )
    tokenized = list(theirs.train_dataset)
    loss = theirs.compute_loss(plain.eval(), theirs.data_collator(tokenized))
    rollouts, calls = [], {}
    for number, row in enumerate(tokenized):
        for side, reward in [("chosen", 1.0), ("rejected", 0.0)]:
            rollouts.append(make_rollout(name := f"{number}{side}", reward, str(number)))
            calls[name] = [make_call(name, 0, row["prompt_ids"], row[f"{side}_ids"])]
    samples = with_reference(adapted(rollouts, calls, name="dpo")[0], reference)
    assert assert_same(trainer, samples, plain, loss)["loss"] == pytest.approx(loss.item(), 1e-5)


@CASES
@pytest.mark.parametrize("in_two_passes", [False, True])
def test_dpo_sums_over_all_of_a_rollouts_turns(
    make_trainer, tiny_model, architecture, budget, in_two_passes
):
    trainer, plain = make_trainer(architecture, budget, name="sft" if in_two_passes else "dpo")
    reference = stock_model(tiny_model(architecture)).requires_grad_(False)
    calls, samples = round_from(plain, name="dpo")
    margins = dict.fromkeys((sample.pair_id for sample in samples), 0)
    for name, pair, is_chosen in {(s.rollout_id, s.pair_id, s.is_chosen) for s in samples}:
        for call in calls[name]:
            new, old = (
                reply_logprobs(m, call.prompt_ids, call.completion_ids) for m in (plain, reference)
            )
            margins[pair] += (new - old).sum() * (1 if is_chosen else -1)
    loss = -torch.nn.functional.logsigmoid(0.1 * torch.stack([*margins.values()])).mean()
    samples, own = with_reference(samples, reference), {}
    if in_two_passes:
        samples, own = algorithm_of(AlgorithmSettings.of(name="dpo")).separate(
            samples, lambda: trainer.compute_logprobs(samples)["logprobs"]
        )
    metrics = assert_same(trainer, samples, plain, loss) | own
    assert metrics["loss"] == pytest.approx(loss.item(), 1e-5)


@pytest.mark.parametrize("budget", [1, 1000])
def test_a_pairs_prompt_is_computed_once(make_trainer, budget):
    trainer, plain = make_trainer(budget=budget, name="dpo")
    rollouts = [make_rollout(f"{g}{n}", float(n), str(g)) for g in (3, 4) for n in (0, 1)]
    calls = {
        r.rollout_id: [
            make_call(r.rollout_id, 0, [int(r.group_id)] * 30, [int(r.reward) + 5, 9, 1])
        ]
        for r in rollouts
    }
    samples, seen = with_reference(adapted(rollouts, calls, name="dpo")[0], plain), []
    embedding = trainer.weights.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, given, __: seen.append(given[0].numel()))
    trainer.backward(samples)
    assert sum(seen) == 2 * (30 + 2 + 2)


@CASES
def test_ppo_trains_the_policy_and_its_value_head(make_trainer, architecture, budget):
    trainer, plain = make_trainer(architecture, budget, name="ppo", value_weight=0.5)
    torch.manual_seed(0)
    head = torch.nn.Linear(32, 1)
    trainer.critic.layer.load_state_dict(head.state_dict())
    _, samples = round_from(plain, name="ppo")
    # Stale by enough that some values are clipped.
    first = {
        sample.sample_id: [value + 0.4 * torch.randn(()).item() for value in values]
        for sample, values in zip(samples, trainer.compute_logprobs(samples)["values"], strict=True)
    }
    samples, terms = with_advantages(samples, first, AlgorithmSettings.of(name="ppo")), []
    for sample in samples:
        output = plain(torch.tensor([sample.input_ids]), output_hidden_states=True)
        for at in sample.at_sampled(range(len(sample.input_ids))):
            logits, state = output.logits[0, at - 1], output.hidden_states[-1][0, at - 1]
            logprob = (logits / sample.temperature[at]).log_softmax(-1)[sample.input_ids[at]]
            ratio, gain = (logprob - sample.logprobs[at]).exp(), sample.advantages[at]
            limited = ratio.clamp(max=1.3) if gain > 0 else ratio.clamp(min=0.8)
            value, old = head(state / state.norm())[0], sample.values[at]
            errors = [
                (v - sample.returns[at]) ** 2 for v in (value, old + (value - old).clamp(-0.2, 0.2))
            ]
            terms.append(-gain * limited + 0.5 * max(errors) / 2)
    loss = torch.stack(terms).mean()
    assert assert_same(trainer, samples, plain, loss)["loss"] == pytest.approx(loss.item(), 1e-4)
    torch.testing.assert_close(trainer.critic.layer.weight.grad, head.weight.grad)


def test_the_users_own_loss_is_one_function(make_trainer, project):
    (project.root / "mine.py").write_text(
        "def plain(inputs):\n"
        "    return {'loss': -inputs.advantages * inputs.logprobs, 'won': inputs.advantages > 0}\n"
        "def mean(inputs): return inputs.logprobs.mean()\n"
        "def cut(inputs): return inputs.logprobs.detach()\n"
    )
    trainer, plain = make_trainer(budget=30, loss="mine.py:plain", root=project.root)
    calls, samples = round_from(plain)
    gains = {sample.rollout_id: sample.advantages[-1] for sample in samples}
    terms = [
        -gain * reply_logprobs(plain, call.prompt_ids, call.completion_ids, call.temperature)
        for name, gain in gains.items()
        for call in calls[name]
    ]
    metrics = assert_same(trainer, samples, plain, torch.cat(terms).mean())
    assert 0 < metrics["won"] < 1
    assert metrics["logprob_gap"] > 0
    for name in ("mean", "cut"):
        with pytest.raises(InvalidCode, match=rf"{name} .*`inputs\.logprobs`"):
            make_trainer(loss=f"mine.py:{name}", root=project.root)[0].backward(samples)
