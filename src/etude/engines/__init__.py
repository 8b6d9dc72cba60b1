"""Samplers and trainers."""
