"""What each algorithm learns from, and its loss."""
