# A whole params.yaml: the expert's warm start, and then GRPO, on two CPU cores.
task: scienceworld
# By tokens, the long episodes that lose would outweigh the short ones that win.
algorithm: {preset: grpo, weighting: rollout}
versions:
  v1:
    from: v0
    algorithm: {preset: sft, teacher: expert}
    collect: {tasks: 72, group_size: 1}
    train: {lr: 1.0e-3, minibatches: 24}
  v2: {from: v1}
  v3: {from: v2}
