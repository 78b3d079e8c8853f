from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint64_t

from turnout.ext.packets cimport Layout
from turnout.tun.backlog_linux cimport Backlog, Parcel
from turnout.tun.frames_linux cimport Frame
from turnout.tun.runs_linux cimport Ports, Run

cdef struct Entry:
    Ports ports
    Entry* next  # in its bucket
    int outlet
    int64_t outlet_number  # since a descriptor is used again
    bint has_failed  # so its datagrams go to the loop, which reports the error
    uint64_t sent
    uint64_t received
    uint64_t datagrams

ctypedef struct Outlet:
    int64_t number  # 0 while this descriptor is not lent
    Ports ports  # the client's half

cdef class Lanes:
    cdef PyThread_type_lock lock  # over entries and outlets, and held while an outlet is in use
    cdef Entry** buckets
    cdef Outlet* outlets  # by descriptor
    cdef int outlet_count
    cdef int64_t last_number
    cdef dict handlers
    cdef set open_lanes
    cdef uint64_t seed
    cdef int tun, poll
    cdef uint16_t identity  # of the next IPv4 reply
    cdef Backlog backlog
    # Only the pump's thread uses these.
    cdef Run leaving
    cdef uint8_t* payloads
    cdef uint8_t* slots

    cdef void forward(self, Frame* frame, Py_ssize_t size, const Layout* layout) noexcept nogil
    cdef void flush(self) noexcept nogil
    cdef void receive(self, int descriptor) noexcept nogil
    cdef deliver(self, const Parcel* parcel)
    cdef Entry* usable(self, const Ports* ports) noexcept nogil
    cdef Entry** place_of(self, const Ports* ports) noexcept nogil
    cdef void catch_up(self, Entry* entry) noexcept nogil
