"""Rollout collection: runs an agent on tasks, through the store, runners and the gateway."""
