"""Finds the process behind a socket, and the rules' keys that it meets. Start at `lookup`."""
