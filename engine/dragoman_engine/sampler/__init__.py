"""Batched sampling: logits processors, truncation and the Gumbel-max trick."""
