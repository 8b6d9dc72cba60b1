"""Runs in verl's interpreter: its own advantages and losses, on the tensors in a file."""

import sys

import numpy as np
import torch
from verl.trainer.ppo import core_algos
from verl.workers.config import ActorConfig

given = torch.load(sys.argv[1])
rewards, mask = given["rewards"][:, None], torch.ones(1, len(given["new"]))
advantages, _ = core_algos.compute_grpo_outcome_advantage(
    rewards, torch.ones_like(rewards), np.array(given["groups"])
)
# Etude has no second clip for negative advantages, so verl's is put out of reach.
config = ActorConfig(
    strategy="fsdp2",
    rollout_n=1,
    use_dynamic_bsz=True,
    clip_ratio_low=0.2,
    clip_ratio_high=0.3,
    clip_ratio_c=1e9,
)
results = {"grpo": advantages[:, 0]}
arguments = (rewards, torch.ones_like(rewards), np.array(given["groups"]))
results["grpo_no_std"] = core_algos.compute_grpo_outcome_advantage(
    *arguments, norm_adv_by_std_in_grpo=False
)[0][:, 0]
results["rloo"] = core_algos.compute_rloo_outcome_advantage(*arguments)[0][:, 0]
rows = given["rows"]
results["gae"] = core_algos.compute_gae_advantage_return(
    rows["rewards"], rows["values"], rows["mask"], 0.9, 0.8
)
new_values = rows["new_values"].clone().requires_grad_()
value_loss = core_algos.compute_value_loss(
    new_values, results["gae"][1], rows["values"], rows["mask"], 0.2
)[0]
value_loss.backward()
results["value_loss"] = (value_loss.detach(), new_values.grad)
results["rollout_mean"] = core_algos.agg_loss(rows["values"], rows["mask"], "seq-mean-token-mean")
weights = (given["old"] - given["sampled"]).exp().clamp(max=2)[None]
for name, old, weight in [("plain", "sampled", None), ("reweighed", "old", weights)]:
    new = given["new"].clone().requires_grad_()
    loss, _ = core_algos.compute_policy_loss_vanilla(
        given[old][None], new[None], given["advantages"][None], mask, "token-mean", config, weight
    )
    kl = core_algos.kl_penalty(new[None], given["base"][None], "low_var_kl")
    loss = loss + core_algos.agg_loss(0.1 * kl - 0.05 * given["entropy"], mask, "token-mean")
    loss.backward()
    results[name] = (loss.detach(), new.grad)
torch.save(results, sys.argv[1])
