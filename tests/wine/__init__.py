"""Real Windows Python under Wine, with a wheel of this checkout installed.

| module | job |
|---|---|
| `windows` | what the `windows` fixture gives a test; start here |
| `installation` | builds and caches the wheel, the Python and the prefix |
| `gaps/` | what Windows has and Wine lacks |
"""
