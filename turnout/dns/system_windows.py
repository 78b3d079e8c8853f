"""The resolvers of Windows' network adapters."""

import os
from importlib import import_module
from pathlib import Path


def hosts_file() -> Path:
    return Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32/drivers/etc/hosts")


def as_resolv_conf() -> str:
    """Empty if the registry cannot be read, like a missing file."""
    try:
        found = import_module("dns.win32util").get_dns_info()  # it has content only on Windows
    except OSError:
        return ""
    domains = [str(name) for name in (found.domain, *found.search) if name]
    lines = [f"nameserver {server}" for server in found.nameservers]
    return "\n".join([*lines, " ".join(["search", *domains])])
