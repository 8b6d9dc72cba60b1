"""Running parts of a stage on a Ray cluster."""
