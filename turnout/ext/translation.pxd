from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

from turnout.ext.packets cimport Layout

ctypedef struct Session:
    uint8_t addresses[32]  # the client's, then the destination's
    uint16_t client_port
    uint16_t destination_port
    uint32_t first_sequence
    uint16_t next  # in its bucket
    uint16_t idle
    uint8_t address_size  # 0 while the slot is free
    uint8_t peer
    uint8_t finished

cdef class Translation:
    cdef PyThread_type_lock lock  # between the event loop and the thread that translates
    cdef Session* sessions
    cdef uint16_t* buckets
    cdef uint8_t own[2][16]
    cdef uint16_t ports[2]
    cdef uint32_t cursor
    cdef uint64_t seed
    cdef readonly int count
    cdef uint16_t* held  # sessions, by a hash of the client's address

    cdef int translate(self, uint8_t* data, const Layout* layout, bint partial) noexcept nogil
    cdef int apply(self, uint8_t* data, const Layout* layout, bint partial) noexcept nogil
    cdef uint16_t claim(self, const uint8_t* data, const Layout* layout) noexcept nogil
    cdef uint16_t bucket_of(
        self, const uint8_t* addresses, int size, uint16_t first, uint16_t second
    ) noexcept nogil
    cdef uint16_t find(self, const uint8_t* data, const Layout* layout) noexcept nogil
    cdef void release(self, uint16_t slot) noexcept nogil
