"""What each place that holds a desktop's proxy setting must offer."""

from typing import Protocol

from turnout.control.messages import ProxyTarget

Values = dict[str, str | None]  # None: it is not set

# No wildcard, since `127.*` would also match a site's name.
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Store(Protocol):
    @property
    def switches(self) -> tuple[str, ...]:
        """The keys that say whether a proxy is used at all."""

    @property
    def addresses(self) -> tuple[str, ...]:
        """The keys that name the proxy which those switches turn on."""

    def read(self) -> Values: ...

    def pointing_at(self, target: ProxyTarget) -> Values:
        """Values that send all but loopback to the target, in the order to write them."""

    def write(self, values: Values) -> None: ...
