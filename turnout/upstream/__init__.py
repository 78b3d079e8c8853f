"""Dialers, and the engine children behind them."""
