"""Outbound wire formats: request bodies and response parsers."""
