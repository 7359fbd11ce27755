"""Translates a Job into the upstream requests of one backend."""
