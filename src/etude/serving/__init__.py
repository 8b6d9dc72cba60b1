"""Serving a trained version."""
