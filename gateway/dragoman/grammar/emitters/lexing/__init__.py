"""Partitions a scannerless grammar between llguidance's lexer and its parser."""
