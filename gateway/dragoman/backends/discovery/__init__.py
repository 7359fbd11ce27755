"""Tracks which backends are healthy and which models they serve."""
