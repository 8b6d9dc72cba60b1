name: dpo
beta: 0.1
