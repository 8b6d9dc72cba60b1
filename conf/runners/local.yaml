name: local
concurrency: 256
timeout_seconds: 1800
max_attempts: 3
