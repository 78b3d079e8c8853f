# cython: language_level=3, boundscheck=False, wraparound=False
"""Reads and rewrites IP packets. `locate` checks every offset that the rest relies on."""

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from socket import AF_INET, AF_INET6, inet_ntop

cdef enum:
    HOP_BY_HOP = 0
    ROUTING = 43
    FRAGMENT = 44
    DESTINATION_OPTIONS = 60


cdef bint locate(const uint8_t* data, Py_ssize_t size, Layout* layout) noexcept nogil:
    cdef int at
    memset(layout, 0, sizeof(Layout))
    if size >= 20 and data[0] >> 4 == 4:
        at = (data[0] & 15) * 4
        layout.address_size, layout.source = 4, 12
        layout.length, layout.protocol = get16(data + 2), data[9]
        layout.is_fragment = get16(data + 6) & 0x3FFF != 0
        if at < 20 or layout.length > size:
            return False
    elif size >= 40 and data[0] >> 4 == 6:
        at = 40
        layout.address_size, layout.source = 16, 8
        layout.length, layout.protocol = 40 + get16(data + 4), data[6]
        if layout.length > size:
            return False
        while layout.protocol in (HOP_BY_HOP, ROUTING, DESTINATION_OPTIONS):
            if at + 8 > layout.length:
                return False
            layout.protocol = data[at]
            at += 8 + data[at + 1] * 8
        layout.is_fragment = layout.protocol == FRAGMENT
        if layout.is_fragment and at + 8 > layout.length:
            return False
    else:
        return False
    layout.transport = layout.payload = at
    if not layout.is_fragment and (layout.protocol == TCP or layout.protocol == UDP):
        if at + (20 if layout.protocol == TCP else 8) > layout.length:
            return False
        layout.source_port, layout.destination_port = get16(data + at), get16(data + at + 2)
        layout.payload = at + 8
        if layout.protocol == TCP:
            layout.payload, layout.flags = at + (data[at + 12] >> 4) * 4, data[at + 13]
            if layout.payload < at + 20:
                return False
    return layout.payload <= layout.length


cdef uint32_t add_words(uint32_t total, const uint8_t* data, Py_ssize_t size) noexcept nogil:
    """The ones' complement sum of RFC 1071, folded to 16 bits."""
    cdef uint64_t wide = total
    cdef Py_ssize_t at
    for at in range(0, size - 1, 2):
        wide += get16(data + at)
    if size & 1:
        wide += data[size - 1] << 8
    while wide >> 16:
        wide = (wide & 0xFFFF) + (wide >> 16)
    return <uint32_t>wide


cdef inline void adjust(uint8_t* field, uint32_t change) noexcept nogil:
    put16(field, ~add_words((~get16(field) & 0xFFFF) + change, NULL, 0) & 0xFFFF)


cdef void rewrite_tcp(
    uint8_t* data, const Layout* layout, const uint8_t* addresses,
    uint16_t source_port, uint16_t destination_port, bint partial_checksum,
) noexcept nogil:
    """Sets both addresses and ports. A partial checksum covers the pseudo-header alone."""
    cdef int size = 2 * layout.address_size
    cdef uint8_t* tcp = data + layout.transport
    cdef uint32_t change = add_words(
        0xFFFF - add_words(0, data + layout.source, size), addresses, size
    )
    memcpy(data + layout.source, addresses, size)
    if layout.address_size == 4:
        adjust(data + 10, change)
    if partial_checksum:
        put16(tcp + 16, add_words(change, tcp + 16, 2))
    else:
        adjust(tcp + 16, change + 0xFFFF - add_words(0, tcp, 4) + source_port + destination_port)
    put16(tcp, source_port)
    put16(tcp + 2, destination_port)


cdef class Packet:
    @property
    def protocol(self):
        return self.layout.protocol

    @property
    def source_port(self):
        return self.layout.source_port

    @property
    def destination_port(self):
        return self.layout.destination_port

    @property
    def flags(self):
        return self.layout.flags

    @property
    def is_fragment(self):
        return self.layout.is_fragment

    @property
    def header_size(self):
        return self.layout.transport

    @property
    def payload(self):
        return self.data[self.layout.payload:]

    @property
    def ends(self):
        return (
            self.source, self.layout.source_port, self.destination, self.layout.destination_port
        )


cdef Packet packet_of(bytes data, Layout* layout):
    cdef Packet packet = Packet.__new__(Packet)
    cdef int middle = layout.source + layout.address_size
    family = AF_INET if layout.address_size == 4 else AF_INET6
    packet.data, packet.layout = data[:layout.length], layout[0]
    packet.source = inet_ntop(family, data[layout.source:middle])
    packet.destination = inet_ntop(family, data[middle:middle + layout.address_size])
    return packet


def parse(bytes data not None):
    cdef Layout layout
    return packet_of(data, &layout) if locate(data, len(data), &layout) else None


def checksum(bytes data not None):
    return ~add_words(0, data, len(data)) & 0xFFFF
