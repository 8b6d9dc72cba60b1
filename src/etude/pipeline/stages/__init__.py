"""The stages, one function each."""
