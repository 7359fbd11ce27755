"""The HTTP interface, input processing and detokenization."""
