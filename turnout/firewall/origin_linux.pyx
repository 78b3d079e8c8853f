# cython: language_level=3
"""Where a connection that was redirected to a listener had been going."""

from libc.stdint cimport uint32_t
from libc.string cimport memcpy

import socket

from turnout.core import marks
from turnout.core.addresses import pack, unpack

cdef enum:
    NETLINK_NETFILTER = 12


cdef class Origins:
    cdef object netlink

    def __init__(self):
        self.netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)

    def find(self, peer, listener):
        """The ends that the client meant, or None unless Turnout redirected the connection."""
        cdef bytes source = pack(peer[0]), destination = pack(listener[0])
        cdef Ends accepted, origin
        cdef uint32_t mark = 0
        cdef int size = len(source)
        if len(destination) != size:
            return None
        memcpy(accepted.source, <const char*>source, size)
        memcpy(accepted.destination, <const char*>destination, size)
        accepted.address_size = size
        accepted.source_port, accepted.destination_port = peer[1], listener[1]
        if not find_origin(self.netlink.fileno(), &accepted, &origin, &mark):
            return None
        if mark & marks.MASK not in (marks.RELAY, marks.DNS):
            return None
        return (
            unpack(origin.source[:size]),
            origin.source_port,
            unpack(origin.destination[:size]),
            origin.destination_port,
        )

    def close(self):
        self.netlink.close()
