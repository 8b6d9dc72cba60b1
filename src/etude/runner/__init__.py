"""Runners, which lease rollouts from a store and run the agent on them."""
