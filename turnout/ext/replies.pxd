from cpython.object cimport PyObject
from libc.stdint cimport uint8_t, uint16_t, uint32_t

cdef enum:
    SENDER_SIZE = 16  # an IPv6 address, or an IPv4-mapped one
    MAX_MESSAGE = 4096


cdef struct Reply:
    PyObject* on_repeat  # owned
    double until
    double stored_at
    uint32_t ttl
    uint32_t hash
    uint16_t key_size
    uint16_t size
    uint16_t ttl_count
    # The TTLs' offsets follow, then the key, then the message.


cdef class ReadyReplies:
    cdef Reply** slots
    cdef Py_ssize_t held_bytes
    cdef readonly unsigned long long generation

    cdef Reply* answer_in_place(
        self, const uint8_t* sender, uint8_t* message, Py_ssize_t size, double now
    ) noexcept nogil
    cdef Reply** slot_for(self, uint32_t hash, const uint8_t* key, Py_ssize_t size) noexcept
    cdef void release(self) noexcept


cdef int write_sender(bytes address, uint8_t* sender) except -1
cdef uint32_t hash_of(const uint8_t* data, Py_ssize_t size) noexcept nogil
