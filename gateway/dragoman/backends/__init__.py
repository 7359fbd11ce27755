"""The outbound half of the gateway: backend discovery, request translation and dispatch."""
