"""A run's record, and the trackers that show it: MLflow, and other monitors."""
