"""`etude import`: logs, traces, examples and feedback from elsewhere, as traffic."""
