"""The durable record of rollouts in progress: queues with leases, in process or over HTTP."""
