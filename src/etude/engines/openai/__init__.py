"""The sampler for any OpenAI-compatible endpoint, whose weights Etude cannot change."""
