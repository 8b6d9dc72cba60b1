"""Exports of a version's weights, prompt or conversations, for other software."""
