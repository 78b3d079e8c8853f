from libc.stdint cimport int64_t

from turnout.relay.front_linux cimport Front, Visit
from turnout.relay.pump_linux cimport Scratch, Side
from turnout.relay.queues_linux cimport Entry


cdef enum State:
    ARRIVING  # a worker accepted it, and its `visit` says how far it has come
    JOINED  # its sockets are not watched yet
    RELAYING
    DRAINING  # one side is broken; the other is reset once it has what was received
    CLOSED

# What a connection needs from the thread that runs it.
cdef struct Context:
    int index
    int epoll
    int conntrack  # a netlink socket, or -1 until one is needed
    int keepalive_idle
    int64_t drain_patience  # times are in milliseconds
    int64_t connect_patience
    int64_t now
    Front* front
    Visit* latest_visit
    int visit_count
    int load  # its connections
    Scratch scratch

cdef struct Connection:
    State state
    Visit* visit  # NULL if Python joined it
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
cdef void add_load(Context* context, int connections) noexcept nogil
cdef void tune(int fd, int keepalive_idle) noexcept nogil
cdef bint watch(Side* side, Context* context) noexcept nogil
cdef bint advance(Connection* connection, Context* context) noexcept nogil
cdef void abort_connection(Connection* connection, Context* context) noexcept nogil
