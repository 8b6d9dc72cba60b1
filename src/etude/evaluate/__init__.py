"""Scores and paired statistics."""
