"""Turnout, a split-tunnelling router."""

__version__ = "0.1.0"
