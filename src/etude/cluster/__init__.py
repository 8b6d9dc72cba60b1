"""Runners, samplers and trainers on a Ray cluster."""
