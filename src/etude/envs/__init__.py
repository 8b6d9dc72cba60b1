"""Text environments, and the processes that they run in."""
