from libc.stdint cimport uint8_t, uint16_t


cdef struct Endpoint:
    uint8_t address[16]
    uint8_t size  # 4 or 16
    uint16_t port

cdef bint is_loopback(const Endpoint* endpoint) noexcept nogil
cdef bint reaches_loopback(const Endpoint* endpoint) noexcept nogil
cdef void set_endpoint(
    Endpoint* endpoint, const uint8_t* address, size_t size, uint16_t port
) noexcept nogil
cdef int accept_from(int listener, Endpoint* peer) noexcept nogil
cdef int connect_to(int fd, const Endpoint* target) noexcept nogil
cdef bint find_local(int fd, Endpoint* local) noexcept nogil
cdef tuple as_tuple(const Endpoint* endpoint)
