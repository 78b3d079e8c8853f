"""Moves bytes between two sockets."""
