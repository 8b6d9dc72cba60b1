"""The parts of `etude init`."""
