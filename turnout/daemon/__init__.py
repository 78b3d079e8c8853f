"""Wiring, start and stop, and the control API's handlers."""
