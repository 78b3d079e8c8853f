"""One module for each family of parsers.

Each has `run(data)`, which raises only if the product is at fault, `seeds()`, the `WORDS` of its
dictionary and the `MAX_LENGTH` of an input.
"""

NAMES = (
    "tls",
    "quic",
    "packets",
    "cache",
    "rules",
    "lists",
    "links",
    "socks",
    "http",
    "dns",
    "protocols",
    "imports",
    "replay",
    "api",
)
