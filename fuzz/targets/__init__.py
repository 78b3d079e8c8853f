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

# Folders that a target imports and does not test. Instrumenting them would take a minute.
_CARRIERS = ("turnout/apps", "turnout/engines", "turnout/upstream", "turnout/gateway")
UNFOLLOWED = {
    "replay": (*_CARRIERS, "turnout/config", "turnout/nodes", "turnout/lists", "turnout/storage"),
    "api": (*_CARRIERS, "turnout/dns", "turnout/router", "turnout/monitoring", "turnout/fastpath"),
}
