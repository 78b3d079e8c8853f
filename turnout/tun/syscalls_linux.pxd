from libc.stdint cimport uint8_t, uint16_t, uint32_t
from posix.uio cimport iovec

cdef extern from "<sys/epoll.h>" nogil:
    enum:
        EPOLLIN
        EPOLL_CLOEXEC
        EPOLL_CTL_ADD
        EPOLL_CTL_DEL

    ctypedef union epoll_data_t:
        int fd

    struct epoll_event:
        uint32_t events
        epoll_data_t data

    int epoll_create1(int flags)
    int epoll_ctl(int poll, int operation, int descriptor, epoll_event* event)
    int epoll_wait(int poll, epoll_event* events, int count, int timeout)

cdef extern from "<sys/eventfd.h>" nogil:
    int eventfd_write(int descriptor, unsigned long long value)

cdef extern from "<netinet/in.h>" nogil:
    struct in_addr:
        uint32_t s_addr

    struct sockaddr_in:
        in_addr sin_addr

    struct in6_addr:
        uint8_t s6_addr[16]

    struct sockaddr_in6:
        uint16_t sin6_family
        uint16_t sin6_port
        in6_addr sin6_addr

    uint32_t htonl(uint32_t value)
    uint16_t htons(uint16_t value)
    uint16_t ntohs(uint16_t value)

cdef extern from "<sys/socket.h>" nogil:
    enum:
        AF_INET
        AF_INET6

    struct msghdr:
        void* msg_name
        unsigned int msg_namelen
        iovec* msg_iov
        size_t msg_iovlen
        void* msg_control
        size_t msg_controllen

    struct mmsghdr:
        msghdr msg_hdr
        unsigned int msg_len

    struct cmsghdr:
        size_t cmsg_len
        int cmsg_level
        int cmsg_type

    size_t CMSG_LEN(size_t size)
    size_t CMSG_SPACE(size_t size)
    uint8_t* CMSG_DATA(cmsghdr* header)
    Py_ssize_t sendmsg(int descriptor, const msghdr* message, int flags)
    int recvmmsg(int descriptor, mmsghdr* messages, unsigned int count, int flags, void* timeout)


cdef inline int watch(int poll, int descriptor) noexcept nogil:
    cdef epoll_event event
    event.events, event.data.fd = EPOLLIN, descriptor
    return epoll_ctl(poll, EPOLL_CTL_ADD, descriptor, &event)
