# Queues what the pump cannot settle for the event loop. When full, it drops as a link does.

cdef enum:
    FROM_TUN = 0
    HANDLED = -1

cdef struct Queued:
    Queued* next
    int64_t source  # one of the above, or the number of an outside socket
    Py_ssize_t size
    uint8_t* data

cdef enum:
    MAX_PACKETS = 4096
    MAX_BYTES = 8 << 20


cdef class Backlog:
    cdef PyThread_type_lock lock
    cdef Queued* first
    cdef Queued* last
    cdef Py_ssize_t count, size
    cdef bint is_signalled
    cdef int wake_fd  # an eventfd that is readable while packets wait, or -1 for none

    def __cinit__(self):
        self.wake_fd = -1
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
        cdef Queued* queued = NULL
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        if self.count < MAX_PACKETS and self.size < MAX_BYTES:
            queued = <Queued*>malloc(sizeof(Queued) + size)
        if queued:
            queued[0] = Queued(NULL, source, size, <uint8_t*>(queued + 1))
            memcpy(queued.data, data, size)
            if self.first:
                self.last.next = queued
            else:
                self.first = queued
            self.last = queued
            self.count += 1
            self.size += size
        PyThread_release_lock(self.lock)

    cdef void wake(self) noexcept nogil:
        """Wakes the loop, once for a whole batch."""
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        if self.first and not self.is_signalled:
            self.is_signalled = eventfd_write(self.wake_fd, 1) == 0
        PyThread_release_lock(self.lock)

    cdef Queued* pop(self) noexcept nogil:
        """The caller frees it."""
        cdef uint64_t wakes
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        cdef Queued* queued = self.first
        if queued:
            self.first = queued.next
            self.count -= 1
            self.size -= queued.size
        elif self.is_signalled:
            self.is_signalled = read(self.wake_fd, &wakes, sizeof(wakes)) < 0
        PyThread_release_lock(self.lock)
        return queued
