"""Rollout sources: who answers in a round."""
