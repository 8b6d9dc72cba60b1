name: grpo
advantage: rloo
