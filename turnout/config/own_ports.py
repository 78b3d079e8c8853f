"""Finds the nodes that lead back into Turnout, where each flow would dial itself for ever."""

from collections.abc import Callable
from typing import NamedTuple

from turnout.config.model import Config, DnsSettings, ProxySettings
from turnout.nodes.model import Node, endpoint_of

OWN_PORT = "its server is Turnout's own port"

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # and where a connection to each goes


def _is_loopback(address: str) -> bool:
    return address == "::1" or (address.startswith("127.") and address.replace(".", "").isdigit())


class OwnPorts(NamedTuple):
    proxy: ProxySettings
    dns: DnsSettings

    def holds(self, host: str, port: int, is_local: Callable[[str], bool] = _is_loopback) -> bool:
        """`is_local` says whether a listener on every address would be reached at that one."""
        proxy, dns = self
        listening = [proxy.address] if port in proxy.ports else []
        listening += [dns.address] if port == dns.port else []
        is_localhost = host.rpartition(".")[2] == "localhost"
        hosts = list(_WILDCARDS.values()) if is_localhost else [_WILDCARDS.get(host, host)]
        return any(
            each == address or (address in _WILDCARDS and is_local(each))
            for address in listening
            for each in hosts
        )

    def holds_node(self, node: Node) -> bool:
        """Judges by what is written. The daemon also checks what a name resolves to."""
        endpoint = endpoint_of(node)
        return endpoint is not None and self.holds(*endpoint)


def own_port_warnings(config: Config) -> list[str]:
    own = OwnPorts(config.proxy, config.dns)
    return [
        f"{config.path}: node {name} carries nothing: {OWN_PORT}"
        for name, node in config.nodes.items()
        if name not in config.vias and own.holds_node(node)
    ]
