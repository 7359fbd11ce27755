"""The HTTP client that calls backends."""
