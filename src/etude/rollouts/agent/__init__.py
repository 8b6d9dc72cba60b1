"""The user's code: what it may be, what it is given, and what it gives back."""
