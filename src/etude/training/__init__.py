"""Training: from a round's rollouts to samples, optimizer steps and a checkpoint."""
