"""A version's weights, prompt or conversations, in forms that other software reads."""
