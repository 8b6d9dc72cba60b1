name: gigpo
step_discount: 0.95
step_weight: 1.0
