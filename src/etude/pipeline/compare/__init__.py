"""Two versions' answers to the same validation tasks, side by side."""
