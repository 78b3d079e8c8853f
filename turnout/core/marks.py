"""Packet marks. Turnout uses the top byte alone, and leaves the other bits as it finds them."""

MASK = 0xFF000000

ASK = 0x12000000  # routed into the TUN
DIRECT = 0x13000000
RELAY = 0x14000000  # redirected to the daemon's listener
SELF = 0x15000000  # the daemon's, its engines' and WireGuard's own sockets
REPLY = 0x16000000  # made by the daemon for a client; says nothing about the flow
INBOUND = 0x17000000  # on connections only
DNS = 0x18000000  # redirected to the resolver
SNIFF = 0x19000000  # on a SYN only: redirected to the sniffing listener, as a RELAY connection
ORPHANED = 0x1A000000  # on packets only: a datagram whose socket closed before its verdict came
UNCHECKED = 0x1B000000  # direct, but its hello has yet to be read
CHECKING = 0x93000000  # the same, once a part of the hello has been queued; and on later parts
DIRECT_MASK = 0x77000000  # the bits that those two share with DIRECT
PASSED = 0x1C000000  # on packets only: released from a queue to go direct
TRIAL = 0x1D000000  # a guest's SYN that is forwarded only to see where it would leave
REVOKED = 0x1E000000  # on connections only: its socket has closed, so it is judged again
RESUME = 0x1F000000  # on packets only: queued to look at its socket or its way, not for a verdict
WATCHED = 0x80000000  # added to a datagram's verdict that holds for its socket alone
IF_OPEN = 0x40000000  # added to that, if the verdict is for whichever socket had the port just now
EXITS = tuple(number << 24 for number in range(0x20, 0x40))  # one for each link of a node
EXITS_MASK = 0xE0000000  # the bits that they all share

JUDGED = PASSED, UNCHECKED, ASK  # what a packet may leave the queue with
ALL = frozenset({ASK, DIRECT, UNCHECKED, PASSED, RELAY, SNIFF, SELF, REPLY, INBOUND, DNS, *EXITS})
