from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport int64_t, uint8_t

cdef enum:
    FROM_TUN = 0
    HANDLED = -1

cdef struct Parcel:
    Parcel* next
    int64_t source  # one of the above, or the number of an outside socket
    Py_ssize_t size
    uint8_t* data

cdef class Backlog:
    cdef PyThread_type_lock lock
    cdef Parcel* first
    cdef Parcel* last
    cdef Py_ssize_t count, size
    cdef bint is_ringing
    cdef int bell  # an eventfd that is readable while parcels wait, or -1 for none

    cdef void push(self, int64_t source, const void* data, Py_ssize_t size) noexcept nogil
    cdef Parcel* pop(self) noexcept nogil
    cdef void ring(self) noexcept nogil
