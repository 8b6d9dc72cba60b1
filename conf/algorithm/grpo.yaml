name: grpo
clip_low: 0.2
clip_high: 0.3
kl: 0.0
entropy: 0.0
