"""The OpenAI-compatible server that records every call with the model's own token ids."""
