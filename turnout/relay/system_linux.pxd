# The parts of Linux's C interface that Cython does not declare.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from posix.signal cimport sigset_t


cdef extern from "<sys/epoll.h>" nogil:
    enum:
        EPOLLIN, EPOLLOUT, EPOLLPRI, EPOLLERR, EPOLLHUP, EPOLLRDHUP, EPOLLET, EPOLLEXCLUSIVE
        EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL

    ctypedef union epoll_data_t:
        void* ptr

    struct epoll_event:
        uint32_t events
        epoll_data_t data

    int epoll_create1(int flags)
    int epoll_ctl(int epoll, int operation, int fd, epoll_event* event)
    int epoll_wait(int epoll, epoll_event* events, int count, int timeout)

cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC, EFD_NONBLOCK

    int eventfd(unsigned int value, int flags)
    int eventfd_write(int fd, uint64_t value)

cdef extern from "<fcntl.h>" nogil:
    enum:
        O_CLOEXEC, O_NONBLOCK, F_GETPIPE_SZ, F_SETPIPE_SZ, SPLICE_F_MOVE, SPLICE_F_NONBLOCK

    int fcntl(int fd, int command, ...)
    ssize_t splice(int source, void* source_at, int sink, void* sink_at, size_t size, int flags)

cdef extern from "<unistd.h>" nogil:
    int pipe2(int* fds, int flags)

cdef extern from "<sys/socket.h>" nogil:
    enum:
        SOL_SOCKET, SO_KEEPALIVE, SO_LINGER, SHUT_WR, MSG_NOSIGNAL, MSG_DONTWAIT
        SO_ERROR, SO_MARK, AF_INET, AF_INET6, AF_NETLINK
        SOCK_STREAM, SOCK_RAW, SOCK_CLOEXEC, SOCK_NONBLOCK

    ctypedef unsigned int socklen_t

    struct sockaddr:
        unsigned short sa_family

    struct linger:
        int l_onoff
        int l_linger

    int socket(int family, int kind, int protocol)
    int accept4(int fd, sockaddr* peer, socklen_t* size, int flags)
    int connect(int fd, const sockaddr* address, socklen_t size)
    int getsockname(int fd, sockaddr* address, socklen_t* size)
    int getsockopt(int fd, int level, int option, void* value, socklen_t* size)
    ssize_t recv(int fd, void* buffer, size_t size, int flags)
    ssize_t send(int fd, const void* buffer, size_t size, int flags)
    int shutdown(int fd, int how)
    int setsockopt(int fd, int level, int option, const void* value, unsigned int size)

cdef extern from "<netinet/in.h>" nogil:
    enum:
        IPPROTO_TCP, INET6_ADDRSTRLEN

    struct in_addr:
        pass

    struct in6_addr:
        pass

    struct sockaddr_in:
        unsigned short sin_family
        uint16_t sin_port
        in_addr sin_addr

    struct sockaddr_in6:
        unsigned short sin6_family
        uint16_t sin6_port
        in6_addr sin6_addr

cdef extern from "<linux/netlink.h>" nogil:
    enum:
        NETLINK_NETFILTER

cdef extern from "<arpa/inet.h>" nogil:
    uint16_t htons(uint16_t port)
    uint16_t ntohs(uint16_t port)
    int inet_pton(int family, const char* text, void* address)
    const char* inet_ntop(int family, const void* address, char* text, socklen_t size)

cdef extern from "<netinet/tcp.h>" nogil:
    enum:
        TCP_NODELAY, TCP_KEEPIDLE

cdef extern from "<sys/ioctl.h>" nogil:
    enum:
        TIOCOUTQ

    int ioctl(int fd, unsigned long request, ...)

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass

    ctypedef struct pthread_mutex_t:
        pass

    ctypedef struct pthread_rwlock_t:
        pass

    ctypedef struct pthread_rwlockattr_t:
        pass

    int pthread_create(
        pthread_t* thread, void* attributes, void* (*run)(void*) noexcept nogil, void* argument
    )
    int pthread_join(pthread_t thread, void** result)
    int pthread_setname_np(pthread_t thread, const char* name)
    int pthread_sigmask(int how, const sigset_t* mask, sigset_t* previous)
    int pthread_mutex_init(pthread_mutex_t* mutex, void* attributes)
    int pthread_mutex_destroy(pthread_mutex_t* mutex)
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)
    int pthread_rwlockattr_init(pthread_rwlockattr_t* attributes)
    int pthread_rwlock_init(pthread_rwlock_t* lock, pthread_rwlockattr_t* attributes)
    int pthread_rwlock_rdlock(pthread_rwlock_t* lock)
    int pthread_rwlock_wrlock(pthread_rwlock_t* lock)
    int pthread_rwlock_unlock(pthread_rwlock_t* lock)

cdef extern from * nogil:
    """
    #ifdef __GLIBC__
    #define prefer_writers(attributes) \\
        pthread_rwlockattr_setkind_np(attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP)
    #else
    #define prefer_writers(attributes)
    #endif
    #define shared_get(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
    #define shared_swap(place, value) __atomic_exchange_n(place, value, __ATOMIC_SEQ_CST)
    #define shared_add(place, amount) __atomic_add_fetch(place, amount, __ATOMIC_SEQ_CST)
    """
    void prefer_writers(pthread_rwlockattr_t* attributes)
    # For a value that any thread may write.
    int shared_get(int* place)
    int shared_swap(int* place, int value)
    int shared_add(int* place, int amount)
    uint8_t shared_get_byte "shared_get"(uint8_t* place)
    uint8_t shared_set_byte "shared_swap"(uint8_t* place, uint8_t value)

cdef extern from * nogil:
    """
    #define counter_get(counter) __atomic_load_n(counter, __ATOMIC_RELAXED)
    #define counter_add(counter, n) __atomic_store_n(counter, *(counter) + (n), __ATOMIC_RELAXED)
    """
    # For a counter that one thread writes and any may read.
    uint64_t counter_get(uint64_t* counter)
    void counter_add(uint64_t* counter, uint64_t amount)
