"""The `verl:` section, which takes verl's own keys."""
