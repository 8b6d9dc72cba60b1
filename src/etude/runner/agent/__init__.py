"""The user's agent: what it may be, what it is given, and what it returns."""
