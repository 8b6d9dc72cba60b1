"""A run's report: its text summary, and one page that needs no network and has no script."""
