"""The release gate: whether the evidence proves a candidate better, and its promotion."""
