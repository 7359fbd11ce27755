"""Llama-family models: configuration, checkpoint loading and the forward pass."""
