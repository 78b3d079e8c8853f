# Listening sockets that all workers watch, and from which they accept by their load.


cdef bint watch_listener(Shared* shared, int index, int epoll) noexcept nogil:
    cdef c.epoll_event event
    event.events = c.EPOLLIN | c.EPOLLEXCLUSIVE
    event.data.ptr = <void*><size_t>(index + 1)  # which is no pointer's value
    return c.epoll_ctl(epoll, c.EPOLL_CTL_ADD, shared.listeners[index].fd, &event) == 0


cdef void unwatch_listener(Shared* shared, int index, int epoll) noexcept nogil:
    c.epoll_ctl(epoll, c.EPOLL_CTL_DEL, shared.listeners[index].fd, NULL)


cdef void report(Shared* shared, Listener* listener, int error) noexcept nogil:
    c.shared_swap(&listener.error, error)
    notify_loop(shared)


cdef Connection* accept_one(Context* context, int index) noexcept nogil:
    cdef Shared* shared = context.shared
    cdef Listener* listener = &shared.listeners[index]
    cdef Endpoint peer
    cdef int error, fd = accept_from(listener.fd, &peer)
    if fd < 0:
        error = errno
        if error != EAGAIN and error != ECONNABORTED:
            # It stays readable, so trying on would spin.
            unwatch_listener(shared, index, context.epoll)
            report(shared, listener, error)
        return NULL
    cdef Connection* connection = begin_pending(context, fd, listener.ingress, &peer)
    if connection == NULL:
        close(fd)
        return NULL
    add_load(context, 1)
    if fd >= c.shared_get(&shared.descriptor_ceiling):
        # The lowest free number is given out, so little is left. The loop must shed some first.
        unwatch_listener(shared, index, context.epoll)
        report(shared, listener, EMFILE)
    elif context.load * c.shared_get(&shared.workers) > c.shared_get(&shared.load):
        # The kernel wakes the idle worker that has watched longest: go to the back of that line.
        unwatch_listener(shared, index, context.epoll)
        if not watch_listener(shared, index, context.epoll):
            report(shared, listener, errno)
    return connection


cdef Connection* accept_next(Context* context, int index) noexcept nogil:
    """A new connection, or NULL."""
    cdef Connection* connection = NULL
    c.pthread_rwlock_rdlock(&context.shared.lock)
    if context.shared.listeners[index].fd >= 0:
        connection = accept_one(context, index)
    c.pthread_rwlock_unlock(&context.shared.lock)
    return connection
