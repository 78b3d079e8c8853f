"""Totals, history, notices and metrics."""
