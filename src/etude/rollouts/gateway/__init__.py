"""An OpenAI-compatible server that records every call with the very token ids of the model."""
