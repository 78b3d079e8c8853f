"""Turns the configuration of another tool into edits with the same meaning."""
