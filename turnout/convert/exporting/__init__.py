"""Writes a profile as another engine's configuration, or says why it cannot."""
