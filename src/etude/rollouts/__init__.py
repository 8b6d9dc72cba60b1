"""Running an agent and recording it: the store, the gateway and the runner."""
