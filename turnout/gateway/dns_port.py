"""The DNS listener that the configuration asks for, and who may ask any listener."""

from collections.abc import Iterable
from ipaddress import ip_address, ip_network
from weakref import WeakSet

from turnout.config.model import DnsSettings
from turnout.core.addresses import Endpoint
from turnout.core.errors import Failure
from turnout.core.private import is_private_address
from turnout.dns.resolver import NameResolver
from turnout.dns.server import DnsListener, serve_dns
from turnout.router.local import is_loopback, is_ours


class DnsPort:
    def __init__(self, resolver: NameResolver) -> None:
        self._resolver = resolver
        self._listener: DnsListener | None = None
        self._all_listeners: WeakSet[DnsListener] = WeakSet()
        self._allow = [ip_network(each) for each in DnsSettings().allow]
        self._guests = self._allow[:0]
        self.endpoint: Endpoint | None = None

    async def apply(self, settings: DnsSettings) -> None:
        """Raises `Failure` with the old listener back in place."""
        old, old_allow = self.endpoint, self._allow
        wanted = None if settings.port is None else (settings.address, settings.port)
        # First, so that a wider listener never runs with the old list.
        self._allow = [ip_network(each) for each in settings.allow]
        try:
            if wanted != old:
                await self._listen(wanted)
        except Failure:
            self._allow = old_allow
            await self._listen(old)
            raise
        finally:
            self._check_senders_again()

    def set_guests(self, networks: Iterable[str]) -> None:
        """The networks behind the gateway, which may ask by default even if they are public."""
        guests = [ip_network(each) for each in networks]
        if guests != self._guests:
            self._guests = guests
            self._check_senders_again()

    async def serve(self, address: str, port: int) -> DnsListener:
        """A listener for the permitted sources, which the caller closes."""
        listener = await serve_dns(self._resolver, address, port, self._allows)
        self._all_listeners.add(listener)
        return listener

    async def close(self) -> None:
        await self._listen(None)

    async def _listen(self, endpoint: Endpoint | None) -> None:
        listener, self._listener, self.endpoint = self._listener, None, None
        if listener is not None:
            await listener.close()
        if endpoint is not None:
            self._listener = await self.serve(*endpoint)
            self.endpoint = endpoint

    def _check_senders_again(self) -> None:
        for listener in self._all_listeners:
            listener.forget_senders()

    def _allows(self, source: str) -> bool:
        if is_loopback(source) or (not self._allow and is_private_address(source)):
            return True
        if is_ours(source, on_any_link=True):
            return True
        address = ip_address(source)
        return any(address in network for network in self._allow or self._guests)
