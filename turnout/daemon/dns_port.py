"""The DNS listener that the configuration asks for."""

from ipaddress import ip_address, ip_network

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
        self._allow = [ip_network(each) for each in DnsSettings().allow]
        self.endpoint: Endpoint | None = None

    async def apply(self, settings: DnsSettings) -> None:
        """Raises `Failure` with the old listener back in place."""
        old = self.endpoint
        wanted = None if settings.port is None else (settings.address, settings.port)
        if wanted != old:
            try:
                await self._listen(wanted)
            except Failure:
                await self._listen(old)
                raise
        self._allow = [ip_network(each) for each in settings.allow]
        if self._listener is not None:
            self._listener.forget_senders()

    async def close(self) -> None:
        await self._listen(None)

    async def _listen(self, endpoint: Endpoint | None) -> None:
        listener, self._listener, self.endpoint = self._listener, None, None
        if listener is not None:
            await listener.close()
        if endpoint is not None:
            self._listener = await serve_dns(self._resolver, *endpoint, self._allows)
            self.endpoint = endpoint

    def _allows(self, source: str) -> bool:
        if is_loopback(source):
            return True
        if self._allow:
            return any(ip_address(source) in network for network in self._allow) or is_ours(source)
        return is_private_address(source) or is_ours(source)
