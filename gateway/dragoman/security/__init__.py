"""Protections that the gateway and the engine share: logs without input, and the host check."""
