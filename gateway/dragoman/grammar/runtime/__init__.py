"""Enforcement at run time: token masks, guards, forced completion and verification."""
