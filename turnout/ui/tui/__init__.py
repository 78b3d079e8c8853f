"""The terminal UI. Only `turnout tui` imports it.

A page reads and writes through `backend`, always on a thread. All that it shows goes through
`text.plain`, and nothing is ever parsed as markup.
"""
