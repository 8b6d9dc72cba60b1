"""Whose sampling settings hold: the stage's while collecting, and otherwise the agent's own."""

import pytest

from tests.support.scripted import scripted

OWN = {"temperature": 0, "top_p": 0.5, "seed": 7}


def sampled_with(attempt, **options):
    attempt.chat(**options)
    return attempt.calls[-1]


def test_collecting_replaces_the_agents_randomness_and_keeps_the_rest(site):
    attempt = site.attempt(scripted("Hi"), sampling="replaced")
    call = sampled_with(attempt, **OWN, presence_penalty=1, max_tokens=9, extra_body={"top_k": 5})
    assert call.trainable
    assert call.sampling == sampled_with(attempt.another()).sampling | {
        "presence_penalty": 1,
        "max_tokens": 9,
        "top_k": 5,
    }


@pytest.mark.parametrize("greedy", [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}])
def test_a_call_that_is_greedy_by_another_name_explores_too(site, greedy):
    attempt = site.attempt(scripted("Hi"), sampling="replaced")
    call = sampled_with(attempt, extra_body=greedy)
    assert call.sampling == sampled_with(attempt.another()).sampling


@pytest.mark.parametrize("sampling", ["reseeded", "kept"])
def test_otherwise_the_agents_settings_hold_and_in_evaluation_its_seed_too(site, sampling):
    attempt = site.attempt(scripted("Hi"), sampling=sampling)
    one, other = (sampled_with(each, **OWN) for each in (attempt, attempt.another(seed=1)))
    assert (one.temperature, one.sampling["top_p"], one.trainable) == (0, 0.5, False)
    assert (one.sampling["seed"] == other.sampling["seed"]) == (sampling == "kept")


def test_an_auxiliary_model_and_an_agent_that_is_not_trained_are_left_alone(site):
    others = {"auxiliary": {"referee": scripted("5")}, "trained_agents": "writer"}
    attempt = site.attempt(scripted("Hi"), sampling="replaced", **others)
    referee = sampled_with(attempt, model="referee", **OWN).sampling
    assert {name: referee[name] for name in OWN} == OWN
    assert sampled_with(attempt, **OWN).temperature == 0
    assert sampled_with(attempt, extra_headers={"X-Etude-Agent": "writer"}, **OWN).temperature == 1
