"""The inbound APIs. Each dialect parses its requests into Jobs and renders events as responses."""
