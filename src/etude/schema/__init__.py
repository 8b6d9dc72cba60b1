"""The vocabulary that every layer shares, and how it is stored."""
