# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Listening sockets that all workers watch, and from which they accept by their load."""

from libc.errno cimport EAGAIN, ECONNABORTED, EMFILE, errno
from posix.unistd cimport close

from turnout.relay cimport system_linux as c
from turnout.relay.connection_linux cimport Connection, Context, add_load
from turnout.relay.endpoints_linux cimport Endpoint, accept_from
from turnout.relay.front_linux cimport Door, Front
from turnout.relay.visit_linux cimport begin_visit, tell_news


cdef bint watch_door(Front* front, int index, int epoll) noexcept nogil:
    cdef c.epoll_event event
    event.events = c.EPOLLIN | c.EPOLLEXCLUSIVE
    event.data.ptr = <void*><size_t>(index + 1)
    return c.epoll_ctl(epoll, c.EPOLL_CTL_ADD, front.doors[index].fd, &event) == 0


cdef void unwatch_door(Front* front, int index, int epoll) noexcept nogil:
    c.epoll_ctl(epoll, c.EPOLL_CTL_DEL, front.doors[index].fd, NULL)


cdef void report(Front* front, Door* door, int error) noexcept nogil:
    c.shared_swap(&door.error, error)
    tell_news(front)


cdef Connection* accept_one(Context* context, int index) noexcept nogil:
    cdef Front* front = context.front
    cdef Door* door = &front.doors[index]
    cdef Endpoint peer
    cdef int error, fd = accept_from(door.fd, &peer)
    if fd < 0:
        error = errno
        if error != EAGAIN and error != ECONNABORTED:
            unwatch_door(front, index, context.epoll)  # it stays readable, so trying on would spin
            report(front, door, error)
        return NULL
    cdef Connection* connection = begin_visit(context, fd, door.entrance, &peer)
    if connection == NULL:
        close(fd)
        return NULL
    add_load(context, 1)
    if fd >= c.shared_get(&front.descriptor_ceiling):
        # The lowest free number is given out, so little is left. The loop must shed some first.
        unwatch_door(front, index, context.epoll)
        report(front, door, EMFILE)
    elif context.load * c.shared_get(&front.workers) > c.shared_get(&front.load):
        # The kernel wakes the idle worker that has watched longest: go to the back of that line.
        unwatch_door(front, index, context.epoll)
        if not watch_door(front, index, context.epoll):
            report(front, door, errno)
    return connection


cdef Connection* answer_door(Context* context, int index) noexcept nogil:
    """A new connection, or NULL."""
    cdef Connection* connection = NULL
    c.pthread_rwlock_rdlock(&context.front.lock)
    if context.front.doors[index].fd >= 0:
        connection = accept_one(context, index)
    c.pthread_rwlock_unlock(&context.front.lock)
    return connection
