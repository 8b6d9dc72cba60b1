"""Chat messages, and how a model's template turns them into token ids and back."""
