import random
from collections import Counter, deque
from contextlib import closing

import pytest
import torch
from scipy.stats import chisquare
from transformers import TopPLogitsWarper

from etude.config.components import SamplerSettings
from etude.engines.embedded import decode_attention
from etude.engines.embedded.decoders import Request, TreeDecoder
from etude.engines.embedded.distribution import draw, score
from etude.engines.embedded.sampler import EmbeddedSampler
from etude.schema.errors import TooLarge
from etude.schema.sampling import Decoding
from tests.support.models import END, ON_TREE, PLAIN, TOKENS
from tests.support.reference import reply_logits, reply_logprobs, stock_model

LLAMA_BYTES_PER_NODE = (2 * 2 * 16 + 32) * 4


def open_sampler(model, max_model_len=64, cache_mb=1, **settings):
    settings = SamplerSettings.of(cache_mb=cache_mb, **settings)
    return closing(EmbeddedSampler(model, settings, max_model_len, {END}))


def related_prompts(seed, count):
    rng = random.Random(seed)
    prompts = [[2]]
    for _ in range(count):
        stem = rng.choice(prompts)[: rng.randint(1, 20)]
        prompts.append(stem + rng.choices(range(2, len(TOKENS)), k=rng.randint(0, 12)))
    return prompts[1:]


def complete_all(sampler, requests):
    futures = [sampler.submit(*request) for request in requests]
    return [future.result(timeout=120) for future in futures]


def count_computed_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(
        lambda _module, inputs, _output: counts.append(inputs[0].numel())
    )
    return counts


def assert_true_logprobs(folder, device="cpu"):
    settings = [(1.0, 1.0), (0.6, 1.0), (1.3, 0.8)]
    requests = [
        (prompt, Decoding(*settings[seed % 3], max_tokens=10, seed=seed))
        for seed, prompt in enumerate(related_prompts(0, 24))
    ]
    with open_sampler(stock_model(folder).to(device), batch_tokens=16) as sampler:
        completions = complete_all(sampler, requests)
    plain = stock_model(folder)
    for (prompt, decoding), completion in zip(requests, completions, strict=True):
        reply = completion.token_ids
        expected = reply_logprobs(plain, prompt, reply, decoding.temperature, decoding.top_p)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert END not in reply[:-1]
        assert completion.finish_reason == ("stop" if reply[-1] == END else "length")
        assert reply[-1] == END or len(reply) == 10


@pytest.mark.parametrize("architecture", ON_TREE + PLAIN)
def test_logprobs_are_those_of_the_distribution_sampled_from(tiny_model, architecture):
    assert_true_logprobs(tiny_model(architecture))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_gathering_keys_as_on_a_gpu_changes_nothing(tiny_model, monkeypatch, architecture):
    monkeypatch.setattr(decode_attention, "is_cpu_float", lambda _: False)
    monkeypatch.setattr(decode_attention, "GATHERED_AT_ONCE", 2000)
    assert_true_logprobs(tiny_model(architecture))


@pytest.mark.parametrize("architecture", ["llama", "mistral", "lfm2"])
def test_temperature_zero_is_the_greedy_reply_even_beside_sampled_ones(tiny_model, architecture):
    plain = stock_model(tiny_model(architecture))
    prompt = [5, 6, 7, 8]
    expected = plain.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)
    with open_sampler(stock_model(tiny_model(architecture))) as sampler:
        greedy, _ = complete_all(sampler, [(prompt, Decoding(t, 1, 12)) for t in (0, 1)])
    assert greedy.token_ids == expected[0, len(prompt) :].tolist()
    assert set(greedy.logprobs) == {0.0}


def test_tokens_are_drawn_as_often_as_their_probability_says(tiny_model):
    model, prompt, draws = stock_model(tiny_model()), [3, 4, 5], 4000
    with torch.no_grad():
        expected = TopPLogitsWarper(0.9)(None, reply_logits(model, prompt, [0]) / 0.8)[0]
    with open_sampler(model) as sampler:
        requests = [(prompt, Decoding(0.8, 0.9, 1, seed)) for seed in range(draws)]
        counts = Counter(completion.token_ids[0] for completion in complete_all(sampler, requests))
    allowed = expected.isfinite().nonzero()[:, 0].tolist()
    assert set(counts) == set(allowed)
    frequencies = expected.double().softmax(-1)[allowed] * draws
    assert chisquare([counts[token] for token in allowed], frequencies).pvalue > 0.01


@pytest.mark.parametrize("vocabulary", [1000, 1024])
def test_a_draw_inverts_the_running_sum_of_a_large_vocabulary(vocabulary):
    logits = torch.randn(2, vocabulary, generator=torch.Generator().manual_seed(0))
    chances = logits.double().softmax(-1)
    middles = (chances.cumsum(-1) - chances / 2).flatten().tolist()
    tokens, logprobs = draw(logits, [(1.0, 1.0)] * 2, sorted([0, 1] * vocabulary), middles)
    assert tokens == [*range(vocabulary)] * 2
    assert logprobs == pytest.approx(chances.log().flatten().tolist(), abs=1e-5)


def test_a_reply_depends_on_its_seed_and_not_on_its_company_or_the_cache(tiny_model):
    model = stock_model(tiny_model())
    requests = [(p, Decoding(1, 1, 8, seed)) for seed, p in enumerate(related_prompts(1, 80))]
    with open_sampler(model) as sampler:
        alone = [sampler.submit(*request).result().token_ids for request in requests]
    with open_sampler(model, cache_mb=70 * LLAMA_BYTES_PER_NODE / 2**20) as cramped:
        together = [c.token_ids for c in complete_all(cramped, requests[::-1])][::-1]
    assert together == alone
    assert len(set(map(tuple, alone))) > 60


def test_prefixes_are_computed_once_across_requests_and_turns(tiny_model):
    model = stock_model(tiny_model())
    prompt = list(range(2, 32))
    with open_sampler(model) as sampler:
        computed = count_computed_tokens(model)
        complete_all(sampler, [(prompt, Decoding(1, 1, 1, seed)) for seed in range(8)])
        assert sum(computed) == len(prompt)
        reply = sampler.submit(prompt, Decoding(0, 1, 5)).result().token_ids
        sampler.submit([*prompt, *reply, 7, 8], Decoding(0, 1, 1)).result()
    assert sum(computed) == len(prompt) + len(reply) + 2


@torch.inference_mode()
def test_a_late_request_joins_the_running_batch(tiny_model):
    model = stock_model(tiny_model())
    decoder = TreeDecoder(model, SamplerSettings.of(cache_mb=1), 64)
    early, late = (Request(prompt, Decoding(1, 1, 9), ()) for prompt in ([2, 3], [4, 5, 6]))
    decoder.step(deque([early]))
    passes = count_computed_tokens(model)
    decoder.step(deque([late]))
    assert passes == [1 + 3]
    assert (len(early.token_ids), len(late.token_ids)) == (2, 1)


def test_a_cache_too_small_for_one_call_is_refused(tiny_model):
    with pytest.raises(TooLarge, match=r"sampler\.cache_mb .*\b27\b"):
        open_sampler(stock_model(tiny_model()), cache_mb=0.01)


def test_a_request_that_cannot_fit_is_refused(tiny_model):
    with open_sampler(stock_model(tiny_model())) as sampler, pytest.raises(ValueError, match="64"):
        sampler.submit([2] * 60, Decoding(1, 1, 5))


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_broken_model_fails_every_request_and_hangs_none(tiny_model, architecture):
    model = stock_model(tiny_model(architecture))
    with open_sampler(model) as sampler:
        model.get_output_embeddings().weight.data.fill_(float("nan"))
        for _ in range(2):
            with pytest.raises(FloatingPointError):
                complete_all(sampler, [([2, 3], Decoding(1, 1, 4))] * 3)


def test_a_token_that_left_the_nucleus_is_scored_as_a_member():
    logits = torch.tensor([[0.6, 0.3, 0.1]]).log()
    rows, tokens = torch.tensor([0, 0]), torch.tensor([0, 2])
    logprobs, _ = score(logits, torch.ones(1), torch.tensor([0.5]), rows, tokens)
    assert logprobs.exp().tolist() == pytest.approx([1.0, 0.1 / 0.7])
