"""A policy gradient that can be made NaN. It is apart from the agent, so that verl can load it."""

import math
import os
from pathlib import Path


def loss(inputs):
    losses = -inputs.advantages * (inputs.logprobs - inputs.sampled_logprobs).exp()
    if losses.requires_grad and Path(os.environ["CHAOS"], "nan_gradient").exists():
        losses.register_hook(lambda gradient: gradient * math.nan)
    return losses
