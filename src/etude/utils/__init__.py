"""Plumbing: HTTP servers, processes, locks, progress and code fingerprints."""
