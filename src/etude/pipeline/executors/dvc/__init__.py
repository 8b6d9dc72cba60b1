"""The DVC executor, for `etude run` and the flows."""
