"""Routing, retries, failover and verification."""
