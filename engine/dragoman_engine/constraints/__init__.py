"""Per-sequence constraints on the sampled tokens."""
