# cython: language_level=3, boundscheck=False, wraparound=False
"""Rewrites clients' TCP towards a local listener and back, so that the kernel does the TCP.

The listener sees each client as one of the addresses after its own, at the port that is the
session's slot. The address changes on each lap of the slots, which keeps clear of TIME_WAIT.
"""

from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_release_lock,
)
from libc.stdint cimport uint8_t, uint16_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy

from turnout.ext.packets cimport (
    ACK, FIN, RST, SYN, TCP, Layout, Packet, get32, locate, rewrite_tcp,
)

import os

cdef enum:
    SLOTS = 65536
    FIRST_SLOT = 1024
    PEERS = 13  # what a /28 has left
    CLIENT_FINISHED = 1
    LISTENER_FINISHED = 2
    BOTH_FINISHED = 3
    # In sweeps, which come once a second. Keepalives cross a live connection well within this.
    MAX_IDLE = 3 * 3600
    LINGER = 2


cdef inline uint16_t* held_at(Translation table, const uint8_t* client, int size) noexcept nogil:
    return &table.held[table.bucket_of(client, size // 2, 0, 0)]  # it hashes twice the size


cdef class Translation:
    def __cinit__(self, bytes ipv4, int ipv4_port, bytes ipv6, int ipv6_port):
        if len(ipv4) != 4 or len(ipv6) != 16:
            raise ValueError("the listener's addresses must be packed")
        self.sessions = <Session*>calloc(SLOTS, sizeof(Session))
        self.buckets = <uint16_t*>calloc(SLOTS, sizeof(uint16_t))
        self.held = <uint16_t*>calloc(SLOTS, sizeof(uint16_t))
        self.lock = PyThread_allocate_lock()
        if self.sessions == NULL or self.buckets == NULL or self.held == NULL or self.lock == NULL:
            raise MemoryError
        memcpy(self.own[0], <const char*>ipv4, 4)
        memcpy(self.own[1], <const char*>ipv6, 16)
        self.ports[0], self.ports[1] = ipv4_port, ipv6_port
        self.seed = int.from_bytes(os.urandom(8), "big")

    def __dealloc__(self):
        free(self.sessions)
        free(self.buckets)
        free(self.held)
        if self.lock:
            PyThread_free_lock(self.lock)

    def open(self, Packet syn not None):
        """Starts a session, and returns the port that the listener will see; 0 when full."""
        cdef const uint8_t* data = syn.data
        cdef Layout* layout = &syn.layout
        if layout.protocol != TCP or layout.is_fragment:
            raise ValueError("not a TCP packet")
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        cdef uint16_t slot = self.claim(data, layout)
        PyThread_release_lock(self.lock)
        return slot

    def held_by(self, Packet syn not None):
        """The sessions of the packet's source, and of the rare address that hashes alike."""
        cdef const uint8_t* data = syn.data
        return held_at(self, data + syn.layout.source, syn.layout.address_size)[0]

    def close(self, uint16_t slot):
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        if self.sessions[slot].address_size:
            self.release(slot)
        PyThread_release_lock(self.lock)

    def sweep(self):
        cdef int slot
        cdef Session* session
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        for slot in range(FIRST_SLOT, SLOTS if self.count else 0):
            session = &self.sessions[slot]
            if session.address_size:
                session.idle += 1
                if session.idle > (LINGER if session.finished == BOTH_FINISHED else MAX_IDLE):
                    self.release(slot)
        PyThread_release_lock(self.lock)

    def rewrite(self, bytes data not None):
        """The translated packet, or None if it belongs to no session."""
        cdef bytearray copy = bytearray(data)
        cdef Layout layout
        if locate(copy, len(copy), &layout) and self.translate(copy, &layout, False):
            return bytes(copy)
        return None

    cdef int translate(self, uint8_t* data, const Layout* layout, bint partial) noexcept nogil:
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        cdef int translated = self.apply(data, layout, partial)
        PyThread_release_lock(self.lock)
        return translated

    cdef uint16_t claim(self, const uint8_t* data, const Layout* layout) noexcept nogil:
        cdef uint16_t slot = self.find(data, layout)
        if slot:
            self.release(slot)
        if self.count == SLOTS - FIRST_SLOT:
            return 0
        while True:
            self.cursor += 1
            slot = self.cursor % SLOTS
            if slot >= FIRST_SLOT and not self.sessions[slot].address_size:
                break
        cdef Session* session = &self.sessions[slot]
        memcpy(session.addresses, data + layout.source, 2 * layout.address_size)
        session.address_size = layout.address_size
        session.client_port, session.destination_port = layout.source_port, layout.destination_port
        session.first_sequence = get32(data + layout.transport + 4)
        session.peer = 1 + self.cursor // SLOTS % PEERS
        session.idle = session.finished = 0
        cdef uint16_t bucket = self.bucket_of(
            session.addresses, layout.address_size, layout.source_port, layout.destination_port
        )
        session.next, self.buckets[bucket] = self.buckets[bucket], slot
        self.count += 1
        held_at(self, session.addresses, session.address_size)[0] += 1
        return slot

    cdef int apply(self, uint8_t* data, const Layout* layout, bint partial) noexcept nogil:
        cdef int size = layout.address_size
        cdef int family = size == 16
        cdef uint8_t addresses[32]
        cdef uint16_t slot
        cdef Session* session
        cdef uint8_t side
        if layout.protocol != TCP or layout.is_fragment:
            return False
        if (
            layout.source_port == self.ports[family]
            and memcmp(data + layout.source, self.own[family], size) == 0
        ):
            session, side = &self.sessions[layout.destination_port], LISTENER_FINISHED
            if session.address_size != size or (
                data[layout.source + 2 * size - 1] != self.own[family][size - 1] + session.peer
            ):
                return False
            memcpy(addresses, session.addresses + size, size)
            memcpy(addresses + size, session.addresses, size)
            rewrite_tcp(
                data, layout, addresses, session.destination_port, session.client_port, partial
            )
        else:
            slot = self.find(data, layout)
            session, side = &self.sessions[slot], CLIENT_FINISHED
            if not slot or (
                layout.flags & (SYN | ACK) == SYN
                and get32(data + layout.transport + 4) != session.first_sequence
            ):
                return False
            memcpy(addresses, self.own[family], size)
            memcpy(addresses + size, self.own[family], size)
            addresses[size - 1] += session.peer
            rewrite_tcp(data, layout, addresses, slot, self.ports[family], partial)
        session.idle = 0
        if layout.flags & RST:
            session.finished = BOTH_FINISHED
        elif layout.flags & FIN:
            session.finished |= side
        return True

    cdef uint16_t bucket_of(
        self, const uint8_t* addresses, int size, uint16_t first, uint16_t second
    ) noexcept nogil:
        cdef uint64_t mixed = self.seed ^ (<uint64_t>first << 16 | second)
        cdef int at
        for at in range(0, 2 * size, 4):
            mixed = (mixed * 0x9E3779B97F4A7C15ULL) ^ (mixed >> 29) ^ get32(addresses + at)
        return (mixed * 0x9E3779B97F4A7C15ULL) >> 48

    cdef uint16_t find(self, const uint8_t* data, const Layout* layout) noexcept nogil:
        cdef const uint8_t* addresses = data + layout.source
        cdef Session* session
        cdef uint16_t slot = self.buckets[
            self.bucket_of(
                addresses, layout.address_size, layout.source_port, layout.destination_port
            )
        ]
        while slot:
            session = &self.sessions[slot]
            if (
                session.client_port == layout.source_port
                and session.destination_port == layout.destination_port
                and session.address_size == layout.address_size
                and memcmp(session.addresses, addresses, 2 * layout.address_size) == 0
            ):
                break
            slot = session.next
        return slot

    cdef void release(self, uint16_t slot) noexcept nogil:
        cdef Session* session = &self.sessions[slot]
        cdef uint16_t* link = &self.buckets[
            self.bucket_of(
                session.addresses, session.address_size,
                session.client_port, session.destination_port,
            )
        ]
        while link[0] != slot:
            link = &self.sessions[link[0]].next
        link[0] = session.next
        held_at(self, session.addresses, session.address_size)[0] -= 1
        session.address_size = 0
        self.count -= 1
