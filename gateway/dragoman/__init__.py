"""A gateway for LLM servers: any dialect in, any backend out, constraints enforced."""

__version__ = "0.1.0"
