"""Giving up rights: the daemon's capabilities, and its children's user."""
