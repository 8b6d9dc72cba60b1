"""Scores on held-out tasks, with paired statistics."""
