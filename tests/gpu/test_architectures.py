"""The CPU suite's exact comparisons, on tiny models of every architecture."""

import pytest

from tests.engines.test_gradients import assert_plain_gradient
from tests.engines.test_sampler import assert_true_logprobs
from tests.gpu.models import DEVICE
from tests.support.models import ON_TREE, PLAIN


@pytest.mark.parametrize("architecture", ON_TREE + PLAIN)
@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "full"])
def test_gradient(tiny_model, tmp_path, architecture, lora):
    folder = tiny_model(architecture)
    assert_plain_gradient(folder, tmp_path, 0, lora=lora, budget=60, device=DEVICE, kl=0.1)


@pytest.mark.parametrize("architecture", ON_TREE + PLAIN)
def test_sampled_logprobs(tiny_model, architecture):
    assert_true_logprobs(tiny_model(architecture), DEVICE)
