# The life of one relayed connection, as a state machine that a worker drives.

cdef enum State:
    PENDING  # a worker accepted it, and its `pending` says how far it has come
    JOINED  # its sockets are not watched yet
    AWAITING_HELLO  # it is a direct flow, but its first bytes could name a site that is not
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
    Shared* shared
    Pending* latest_pending
    int pending_count
    int load  # its connections
    Scratch scratch

cdef struct Connection:
    State state
    Pending* pending  # NULL if Python joined it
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


cdef Connection* new_connection() noexcept nogil:
    cdef Connection* connection = <Connection*>calloc(1, sizeof(Connection))
    if connection != NULL:
        connection.state = JOINED
        connection.client.connection = connection.upstream.connection = connection
        connection.runnable.connection = connection.draining.connection = connection
        connection.closed.connection = connection.inbox.connection = connection
    return connection


cdef void free_connection(Connection* connection) noexcept nogil:
    free(connection.client.held)
    free(connection.upstream.held)
    free(connection.pending)
    free(connection)


cdef void add_load(Context* context, int connections) noexcept nogil:
    context.load += connections
    c.shared_add(&context.shared.load, connections)


cdef void tune(int fd, int keepalive_idle) noexcept nogil:
    cdef int on = 1
    if c.setsockopt(fd, c.IPPROTO_TCP, c.TCP_NODELAY, &on, sizeof(on)) == 0:
        c.setsockopt(fd, c.IPPROTO_TCP, c.TCP_KEEPIDLE, &keepalive_idle, sizeof(int))
        c.setsockopt(fd, c.SOL_SOCKET, c.SO_KEEPALIVE, &on, sizeof(on))


cdef bint watch(Side* side, Context* context) noexcept nogil:
    cdef c.epoll_event event
    event.events = c.EPOLLIN | c.EPOLLOUT | c.EPOLLPRI | c.EPOLLRDHUP | c.EPOLLET
    event.data.ptr = side
    return c.epoll_ctl(context.epoll, c.EPOLL_CTL_ADD, side.fd, &event) == 0


cdef void close_side(Side* side, Context* context, bint reset) noexcept nogil:
    cdef c.linger no_linger = c.linger(1, 0)
    if reset:
        c.setsockopt(side.fd, c.SOL_SOCKET, c.SO_LINGER, &no_linger, sizeof(no_linger))
    # Closing alone would leave it watched while a child between fork and exec has a copy.
    c.epoll_ctl(context.epoll, c.EPOLL_CTL_DEL, side.fd, NULL)
    close(side.fd)
    drop_backlog(side, &context.scratch)


cdef void finish(Connection* connection, Context* context, bint reset) noexcept nogil:
    close_side(&connection.client, context, reset)
    close_side(&connection.upstream, context, reset)
    connection.state = CLOSED


cdef void abort_connection(Connection* connection, Context* context) noexcept nogil:
    if connection.state != CLOSED:
        finish(connection, context, True)


cdef inline bint exhausted(const Side* side) noexcept nogil:
    return side.ended and backlog(side) == 0


cdef void pass_eof(Side* source, Side* sink) noexcept nogil:
    if exhausted(source) and not (sink.shut or source.broken or sink.broken):
        sink.shut = True
        if c.shutdown(sink.fd, c.SHUT_WR) < 0:
            mark_broken(sink)


cdef bint relay(Connection* connection, Context* context) noexcept nogil:
    cdef Side* client = &connection.client
    cdef Side* upstream = &connection.upstream
    cdef bint more = pump(client, upstream, &context.scratch)
    more |= pump(upstream, client, &context.scratch)
    if exhausted(client) and exhausted(upstream) and not (client.broken or upstream.broken):
        finish(connection, context, False)  # which sends the last EOF
        return False
    pass_eof(client, upstream)
    pass_eof(upstream, client)
    if client.broken or upstream.broken:
        connection.state = DRAINING
        connection.delivered_at = context.now
    return more


cdef bint drain(Connection* connection, Context* context) noexcept nogil:
    cdef Side* dead = &connection.client
    cdef Side* survivor = &connection.upstream
    cdef int unacknowledged = 0
    cdef int64_t delivered
    cdef bint more
    if not dead.broken:
        dead, survivor = survivor, dead
    more = pump(dead, survivor, &context.scratch)
    more |= pump(survivor, dead, &context.scratch)
    # A reset destroys whatever the kernel has not delivered yet.
    c.ioctl(survivor.fd, c.TIOCOUTQ, &unacknowledged)
    delivered = <int64_t>(dead.count - backlog(dead)) - unacknowledged
    if delivered != connection.delivered:
        connection.delivered = delivered
        connection.delivered_at = context.now
    if (
        survivor.broken
        or exhausted(dead) and unacknowledged == 0
        or context.now - connection.delivered_at >= context.drain_patience
    ):
        finish(connection, context, True)
        return False
    return more


cdef bint advance(Connection* connection, Context* context) noexcept nogil:
    """Takes one turn, and returns whether it wants another without waiting for an event.

    No event says that bytes were acknowledged, so one that is DRAINING also needs regular turns.
    """
    cdef bint more = False
    if connection.state == JOINED:
        tune(connection.client.fd, context.keepalive_idle)
        tune(connection.upstream.fd, context.keepalive_idle)
        connection.client.writable = connection.upstream.writable = True
        if watch(&connection.client, context) and watch(&connection.upstream, context):
            connection.state = RELAYING
        else:
            finish(connection, context, True)
    if connection.state == RELAYING:
        more = relay(connection, context)
    if connection.state == DRAINING:
        more = drain(connection, context)
    return more
