"""Benchmarks: `python -m bench` compares Turnout with its peers. See docs/performance.md."""
