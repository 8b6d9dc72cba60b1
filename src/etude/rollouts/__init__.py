"""Running an agent and recording it: the agent, its runners, the gateway and the store."""
