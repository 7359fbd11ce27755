"""The inference engine: serves one model on one device, over HTTP, with the contract's types."""
