"""Turns a run's files into its record, and sends that to the trackers."""
