"""`make booted`: tests of the package and the service on a Debian that QEMU boots in the lab.

| module | job |
|---|---|
| `image` | builds the machine's disk |
| `guest` | boots it in the place of the lab's `host`, and runs commands on it |
| `probe` | runs on it, and tries to leak from the start of the boot to the end of the shutdown |

Each test module has a fresh machine, and its tests build on each other in order.
"""
