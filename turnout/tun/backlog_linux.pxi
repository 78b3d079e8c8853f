# cython: language_level=3
"""What the pump cannot settle, on its way to the event loop. When full, it drops as a link does."""

from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_release_lock,
)
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from posix.unistd cimport read

from turnout.tun.syscalls_linux cimport eventfd_write

cdef enum:
    MAX_PARCELS = 4096
    MAX_BYTES = 8 << 20


cdef class Backlog:
    def __cinit__(self):
        self.bell = -1
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError

    def __dealloc__(self):
        while self.first:
            self.last, self.first = self.first, self.first.next
            free(self.last)
        if self.lock:
            PyThread_free_lock(self.lock)

    cdef void push(self, int64_t source, const void* data, Py_ssize_t size) noexcept nogil:
        cdef Parcel* parcel = NULL
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        if self.count < MAX_PARCELS and self.size < MAX_BYTES:
            parcel = <Parcel*>malloc(sizeof(Parcel) + size)
        if parcel:
            parcel[0] = Parcel(NULL, source, size, <uint8_t*>(parcel + 1))
            memcpy(parcel.data, data, size)
            if self.first:
                self.last.next = parcel
            else:
                self.first = parcel
            self.last = parcel
            self.count += 1
            self.size += size
        PyThread_release_lock(self.lock)

    cdef void ring(self) noexcept nogil:
        """Wakes the loop, once for a whole batch."""
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        if self.first and not self.is_ringing:
            self.is_ringing = eventfd_write(self.bell, 1) == 0
        PyThread_release_lock(self.lock)

    cdef Parcel* pop(self) noexcept nogil:
        """The caller frees it."""
        cdef uint64_t rings
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        cdef Parcel* parcel = self.first
        if parcel:
            self.first = parcel.next
            self.count -= 1
            self.size -= parcel.size
        elif self.is_ringing:
            self.is_ringing = read(self.bell, &rings, sizeof(rings)) < 0
        PyThread_release_lock(self.lock)
        return parcel
