# The parts of Linux's C interface that Cython does not declare.

from libc.stdint cimport uint32_t, uint64_t
from posix.signal cimport sigset_t


cdef extern from "<sys/epoll.h>" nogil:
    enum:
        EPOLLIN, EPOLLOUT, EPOLLPRI, EPOLLERR, EPOLLHUP, EPOLLRDHUP, EPOLLET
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

    struct linger:
        int l_onoff
        int l_linger

    ssize_t recv(int fd, void* buffer, size_t size, int flags)
    ssize_t send(int fd, const void* buffer, size_t size, int flags)
    int shutdown(int fd, int how)
    int setsockopt(int fd, int level, int option, const void* value, unsigned int size)

cdef extern from "<netinet/in.h>" nogil:
    enum:
        IPPROTO_TCP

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

cdef extern from * nogil:
    """
    #define counter_get(counter) __atomic_load_n(counter, __ATOMIC_RELAXED)
    #define counter_add(counter, n) __atomic_store_n(counter, *(counter) + (n), __ATOMIC_RELAXED)
    """
    # For a counter that one thread writes and any may read.
    uint64_t counter_get(uint64_t* counter)
    void counter_add(uint64_t* counter, uint64_t amount)
