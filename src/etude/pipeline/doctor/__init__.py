"""Checks a configuration against this machine, with no weights and no training."""
