"""Readers for the formats that sets of names and addresses come in."""
