"""The fault campaign, in the namespaces of `tests.lab`. docs/testing.md gives its figures.

| module | job |
|---|---|
| `leg` | faults under one configuration, and what must hold after each; start here |
| `faults` | each kind of fault |
| `flood` | a million flows, and what they leave behind |
| `plan` | routes, sites, rules and ways out |
| `stage`, `service` | the lab with a small disk and two uplinks; the service manager |
| `load`, `sites`, `resolver`, `cells` | the traffic, its servers and its checksums |
| `hellos`, `apps`, `program`, `arrivals` | unseen names, programs under app rules, their server |
| `port_reuse` | two programs that take turns on a UDP port |
| `roaming` | flows that are open when the address changes |
| `controls` | proof that each check sees what it looks for |
| `leaks` | the probe and the recorder |
| `ledger` | edits, and which of them were acknowledged |
| `findings` | what went wrong |
"""
