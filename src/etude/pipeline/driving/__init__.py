"""Runs DVC from the library, one run at a time, for `etude run` and the flows."""
