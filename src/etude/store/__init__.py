"""The rollout store: durable queues with leases, in process or over HTTP."""
