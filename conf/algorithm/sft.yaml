name: sft
top_fraction: 0.5
