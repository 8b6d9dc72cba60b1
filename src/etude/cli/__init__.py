"""The etude command."""
