name: embedded
batch_tokens: 1024
save_seconds: 10
