"""Speculative decoding without a draft model."""
