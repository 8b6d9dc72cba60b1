name: verl
batch_tokens: 4096
save_seconds: 60
