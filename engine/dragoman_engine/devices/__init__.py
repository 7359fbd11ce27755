"""Implementations of the decoder's linear layers and paged attention, one for each device type."""
