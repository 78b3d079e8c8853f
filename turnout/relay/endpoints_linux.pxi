# An address and port in the one spelling that the rules see, and the calls that take them.

cdef struct Endpoint:
    uint8_t address[16]
    uint8_t size  # 4 or 16
    uint16_t port

cdef union SocketAddress:
    c.sockaddr any
    c.sockaddr_in v4
    c.sockaddr_in6 v6

cdef const char* MAPPED_PREFIX = b"\0\0\0\0\0\0\0\0\0\0\xff\xff"
cdef const char* ZEROS = b"\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"


cdef bint is_loopback(const Endpoint* endpoint) noexcept nogil:
    if endpoint.size == 4:
        return endpoint.address[0] == 127
    return memcmp(endpoint.address, ZEROS, 15) == 0 and endpoint.address[15] == 1


cdef bint reaches_loopback(const Endpoint* endpoint) noexcept nogil:
    """Also true of the unspecified addresses."""
    if endpoint.size == 4:
        return endpoint.address[0] in (0, 127)
    return memcmp(endpoint.address, ZEROS, 15) == 0 and endpoint.address[15] <= 1


cdef void set_endpoint(
    Endpoint* endpoint, const uint8_t* address, size_t size, uint16_t port
) noexcept nogil:
    if size == 16 and memcmp(address, MAPPED_PREFIX, 12) == 0:
        address, size = address + 12, 4
    memcpy(endpoint.address, address, size)
    endpoint.size, endpoint.port = size, port


cdef void read_address(const SocketAddress* given, Endpoint* endpoint) noexcept nogil:
    if given.any.sa_family == c.AF_INET:
        set_endpoint(endpoint, <const uint8_t*>&given.v4.sin_addr, 4, c.ntohs(given.v4.sin_port))
    else:
        set_endpoint(endpoint, <const uint8_t*>&given.v6.sin6_addr, 16, c.ntohs(given.v6.sin6_port))


cdef int accept_from(int listener, Endpoint* peer) noexcept nogil:
    cdef SocketAddress given
    cdef c.socklen_t size = sizeof(given)
    cdef int fd = c.accept4(listener, &given.any, &size, c.SOCK_CLOEXEC | c.SOCK_NONBLOCK)
    if fd >= 0:
        read_address(&given, peer)
    return fd


cdef int connect_to(int fd, const Endpoint* target) noexcept nogil:
    cdef SocketAddress wanted
    memset(&wanted, 0, sizeof(wanted))
    if target.size == 4:
        wanted.v4.sin_family, wanted.v4.sin_port = c.AF_INET, c.htons(target.port)
        memcpy(&wanted.v4.sin_addr, target.address, 4)
        return c.connect(fd, &wanted.any, sizeof(wanted.v4))
    wanted.v6.sin6_family, wanted.v6.sin6_port = c.AF_INET6, c.htons(target.port)
    memcpy(&wanted.v6.sin6_addr, target.address, 16)
    return c.connect(fd, &wanted.any, sizeof(wanted.v6))


cdef bint find_local(int fd, Endpoint* local) noexcept nogil:
    cdef SocketAddress given
    cdef c.socklen_t size = sizeof(given)
    if c.getsockname(fd, &given.any, &size) < 0:
        return False
    read_address(&given, local)
    return True


cdef tuple as_tuple(const Endpoint* endpoint):
    cdef char[c.INET6_ADDRSTRLEN] text
    cdef int family = c.AF_INET if endpoint.size == 4 else c.AF_INET6
    return c.inet_ntop(family, endpoint.address, text, sizeof(text)).decode("ascii"), endpoint.port
