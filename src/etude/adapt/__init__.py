"""Pure functions between messages, a model's text, recorded calls and token samples."""
