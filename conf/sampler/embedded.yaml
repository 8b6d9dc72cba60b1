name: embedded
cache_mb: 1024
batch_tokens: 1024
