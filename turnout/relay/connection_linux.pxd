from libc.stdint cimport int64_t

from turnout.relay.pump_linux cimport Scratch, Side


cdef enum State:
    JOINED  # its sockets are not watched yet
    RELAYING
    DRAINING  # one side is broken; the other is reset once it has what was received
    CLOSED

# What a connection needs from the thread that runs it.
cdef struct Context:
    int epoll
    int keepalive_idle
    int64_t drain_patience  # times are in milliseconds
    int64_t now
    Scratch scratch

# A connection's place in one of its worker's queues.
cdef struct Entry:
    Entry* next
    void* connection
    bint queued

cdef struct Connection:
    State state
    Side client
    Side upstream
    int64_t delivered  # while draining: how much the survivor has, and since when
    int64_t delivered_at

    Entry runnable
    Entry draining
    Entry closed
    # Guarded by the worker's lock.
    Entry inbox
    bint abort_wanted
    bint retired  # the worker will never touch it again

cdef Connection* new_connection() noexcept nogil
cdef void free_connection(Connection* connection) noexcept nogil
cdef bint advance(Connection* connection, Context* context) noexcept nogil
cdef void abort_connection(Connection* connection, Context* context) noexcept nogil
