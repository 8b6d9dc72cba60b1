"""A run's checkpoints, logs and results on object storage."""
