"""A sampler and a trainer that compute each distinct prefix once, on a token tree."""
