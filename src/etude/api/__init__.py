"""The Python API: `tune`, `dev` and `load`."""
