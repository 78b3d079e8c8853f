"""A private network of namespaces in which tests run the real program.

| module | job |
|---|---|
| `network` | builds the lab; start here |
| `plan` | its addresses and ports |
| `machine` | one namespace: commands, sockets, a snapshot of its state |
| `sites`, `nameserver` | the internet's servers, run on `services`' thread |
| `nodes` | the VPN servers |
| `wire` | what left the machine's uplink |
| `clients` | the ways in which a program reaches Turnout |
| `program` | drives `turnout` |
"""
