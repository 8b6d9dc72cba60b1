"""Algorithms that ask for their own rollouts, and change resources."""
