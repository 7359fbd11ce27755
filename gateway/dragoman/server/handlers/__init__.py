"""Request handlers, one module per kind of route."""
