# Takes an accepted connection through handshake, sniffing and dialling to the relay.
#
# Whatever is unusual or slow is handed over, so refusals and most limits exist only in Python.

cdef enum:
    MAX_PENDING = 512  # in progress on one worker
    MAX_UNREAD = 4096  # has room for a hello with post-quantum keys
    HANDSHAKE_TIMEOUT = 250  # milliseconds, after which Python does the waiting
    SILENCE_TIMEOUT = 20
    CONNECT = 1
    TLS_HANDSHAKE = 0x16
    NO_PASSWORD = 0


cdef void notify_loop(Shared* shared) noexcept nogil:
    if not c.shared_swap(&shared.notified, True):
        c.eventfd_write(shared.notify_fd, 1)


cdef void end_pending(Pending* pending, Context* context) noexcept nogil:
    context.pending_count -= 1
    if pending.earlier != NULL:
        pending.earlier.later = pending.later
    if pending.later != NULL:
        pending.later.earlier = pending.earlier
    else:
        context.latest_pending = pending.earlier


cdef void hand_over(Connection* connection, Context* context) noexcept nogil:
    c.epoll_ctl(context.epoll, c.EPOLL_CTL_DEL, connection.client.fd, NULL)
    if connection.upstream.fd >= 0:
        c.epoll_ctl(context.epoll, c.EPOLL_CTL_DEL, connection.upstream.fd, NULL)
        close(connection.upstream.fd)
    if connection.state == PENDING:
        end_pending(connection.pending, context)
    connection.pending.stage = HANDED_OVER
    connection.state = CLOSED


cdef Connection* begin_pending(
    Context* context, int fd, int ingress, const Endpoint* peer
) noexcept nogil:
    """NULL if there is no memory. The caller holds the shared lock."""
    cdef Connection* connection = new_connection()
    cdef Pending* pending = <Pending*>calloc(1, sizeof(Pending))
    cdef char* unread = <char*>malloc(MAX_UNREAD)
    cdef timespec time
    if connection == NULL or pending == NULL or unread == NULL:
        free(unread)
        free(pending)
        if connection != NULL:
            free_connection(connection)
        return NULL
    connection.state, connection.pending = PENDING, pending
    connection.client.fd, connection.upstream.fd = fd, -1
    connection.client.held = unread
    connection.client.readable = connection.client.writable = True
    clock_gettime(CLOCK_REALTIME, &time)
    pending.started = time.tv_sec + time.tv_nsec / 1e9
    pending.ingress, pending.worker = ingress, context.index
    pending.peer = pending.client = peer[0]
    pending.deadline = context.now + HANDSHAKE_TIMEOUT
    pending.new_flow.connection = connection
    pending.earlier = context.latest_pending
    if pending.earlier != NULL:
        pending.earlier.later = pending
    context.latest_pending = pending
    context.pending_count += 1
    cdef bint ours = (
        context.pending_count <= MAX_PENDING
        # No source is charged for one, so all of them together must fit in the room.
        and context.pending_count * c.shared_get(&context.shared.workers)
        <= c.shared_get(&context.shared.room)
        and may_serve(context.shared, pending)
        and find_local(fd, &pending.local)
    )
    if ours and ingress == REDIRECTED:
        ours = pending.requested = find_true_ends(context.shared, pending, &context.conntrack)
        pending.stage, pending.answered = JUDGING, True
    if not (ours and watch(&connection.client, context)):
        hand_over(connection, context)
    return connection


cdef inline socks.Span unread(const Side* client) noexcept nogil:
    return socks.Span(
        <const uint8_t*>client.held + client.held_start, client.held_end - client.held_start
    )


cdef bint read_more(Connection* connection, Context* context) noexcept nogil:
    """Whether there are new bytes. Hands the connection over if there never will be."""
    cdef Side* client = &connection.client
    cdef ssize_t size, room = MAX_UNREAD - client.held_end
    if not client.readable:
        return False
    size = c.recv(client.fd, client.held + client.held_end, room, 0) if room else 0
    if size > 0:
        client.held_end += size
        client.readable = size == room or client.closing or client.urgent
    elif size < 0 and errno == EAGAIN:
        client.readable = False
    else:
        hand_over(connection, context)
    return size > 0


cdef void send_reply(Side* client, const void* message, ssize_t size) noexcept nogil:
    """A new socket has room for a short message, so anything less means that it is dead."""
    if c.send(client.fd, message, size, c.MSG_NOSIGNAL) != size:
        mark_broken(client)


cdef void grant(Connection* connection) noexcept nogil:
    cdef uint8_t[22] reply
    cdef Endpoint bound
    memset(&bound, 0, sizeof(bound))
    if connection.upstream.fd < 0 or not find_local(connection.upstream.fd, &bound):
        bound.size = 4
    memcpy(reply, b"\5\0\0", 3)
    reply[3] = socks.IPV4 if bound.size == 4 else socks.IPV6
    memcpy(reply + 4, bound.address, bound.size)
    reply[4 + bound.size], reply[5 + bound.size] = bound.port >> 8, bound.port & 0xFF
    send_reply(&connection.client, reply, 6 + bound.size)
    connection.pending.answered = True


cdef void take_greeting(Connection* connection, Context* context) noexcept nogil:
    cdef socks.Span methods
    cdef Py_ssize_t size = socks.read_greeting(unread(&connection.client), &methods)
    if size > 0 and memchr(methods.start, NO_PASSWORD, methods.size) != NULL:
        connection.client.held_start += size
        send_reply(&connection.client, <const char*>b"\5\0", 2)
        connection.pending.stage, connection.pending.greeted = REQUEST, True
    elif size != socks.INCOMPLETE:
        hand_over(connection, context)


cdef void take_request(Connection* connection, Context* context) noexcept nogil:
    cdef Pending* pending = connection.pending
    cdef socks.Target target
    cdef int command = 0
    cdef Py_ssize_t size = socks.read_request(unread(&connection.client), &command, &target)
    if size > 0 and command == CONNECT and target.kind != socks.NAME and target.port:
        connection.client.held_start += size
        set_endpoint(&pending.target, target.host.start, target.host.size, target.port)
        pending.stage, pending.requested = JUDGING, True
    elif size != socks.INCOMPLETE:
        hand_over(connection, context)


cdef void take_name(Connection* connection) noexcept nogil:
    cdef Pending* pending = connection.pending
    cdef socks.Span data = unread(&connection.client)
    cdef int size = SNIFF_INCOMPLETE
    if data.size:
        size = sniff_name(data.start, data.size, pending.name)
    if size != SNIFF_INCOMPLETE:
        pending.stage, pending.sniffed, pending.name_size = JUDGING, True, size


cdef bint dial(Connection* connection, Context* context) noexcept nogil:
    cdef Pending* pending = connection.pending
    cdef int family = c.AF_INET if pending.target.size == 4 else c.AF_INET6
    cdef int fd = c.socket(family, c.SOCK_STREAM | c.SOCK_CLOEXEC | c.SOCK_NONBLOCK, 0)
    cdef unsigned int mark = <unsigned int>context.shared.mark
    connection.upstream.fd = fd
    if fd < 0:
        return False
    if context.shared.mark >= 0 and c.setsockopt(fd, c.SOL_SOCKET, c.SO_MARK, &mark, sizeof(mark)):
        return False
    tune(fd, context.keepalive_idle)
    if connect_to(fd, &pending.target) < 0 and errno != EINPROGRESS:
        pending.error = errno
        return False
    pending.stage, pending.deadline = DIALLING, context.now + context.connect_patience
    return watch(&connection.upstream, context)


cdef void judge(Connection* connection, Context* context) noexcept nogil:
    cdef Pending* pending = connection.pending
    c.pthread_rwlock_rdlock(&context.shared.lock)  # not even a SYN may follow replaced rules
    cdef Decision decision = decide(context.shared, pending)
    cdef bint dialled = decision == GO_DIRECT and dial(connection, context)
    c.pthread_rwlock_unlock(&context.shared.lock)
    if decision == SNIFF:
        if not pending.answered:
            grant(connection)
        pending.stage, pending.deadline = SNIFFING, context.now + SILENCE_TIMEOUT
    elif not dialled:
        hand_over(connection, context)


cdef bint publish(Pending* pending, Shared* shared) noexcept nogil:
    """Makes it a flow that the next reload will find, unless one has just changed its route."""
    c.pthread_rwlock_rdlock(&shared.lock)
    cdef bint direct = decide(shared, pending) == GO_DIRECT
    if direct:
        c.shared_add(&shared.room, -1)
        c.pthread_mutex_lock(&shared.new_flows_lock)
        push(&shared.new_flows, &pending.new_flow)
        c.pthread_mutex_unlock(&shared.new_flows_lock)
    c.pthread_rwlock_unlock(&shared.lock)
    return direct


cdef void start_relaying(Connection* connection) noexcept nogil:
    c.counter_add(&connection.client.count, unread(&connection.client).size)
    connection.state = RELAYING


cdef bint hello_goes_direct(Connection* connection, Shared* shared) noexcept nogil:
    cdef Pending named = connection.pending[0]  # the loop may be reading the original
    cdef socks.Span data = unread(&connection.client)
    named.sniffed, named.name_size = True, sniff_name(data.start, data.size, named.name)
    if named.name_size == SNIFF_INCOMPLETE:
        return False
    c.pthread_rwlock_rdlock(&shared.lock)
    cdef bint direct = decide(shared, &named) == GO_DIRECT
    c.pthread_rwlock_unlock(&shared.lock)
    return direct


cdef void await_hello(Connection* connection, Context* context) noexcept nogil:
    """Holds back the client's first bytes, until it is plain that they name no other route."""
    cdef Side* client = &connection.client
    cdef ssize_t size
    if client.readable and not unread(client).size:
        size = c.recv(client.fd, client.held, MAX_UNREAD, 0)
        client.held_start, client.held_end = 0, max(size, 0)
        if size < 0:
            note_failed_read(client)
        elif 0 < size < MAX_UNREAD and not (client.closing or client.urgent):
            client.readable = False
    if unread(client).size and unread(client).start[0] == TLS_HANDSHAKE:
        if hello_goes_direct(connection, context.shared):
            start_relaying(connection)
        else:
            hand_over(connection, context)
    elif unread(client).size or client.readable or connection.upstream.readable:
        start_relaying(connection)


cdef void finish_dialling(Connection* connection, Context* context) noexcept nogil:
    cdef Pending* pending = connection.pending
    cdef c.socklen_t size = sizeof(pending.error)
    if connection.upstream.broken:
        c.getsockopt(connection.upstream.fd, c.SOL_SOCKET, c.SO_ERROR, &pending.error, &size)
        hand_over(connection, context)
    elif not connection.upstream.writable:
        return
    elif publish(pending, context.shared):
        if not pending.answered:
            grant(connection)
        end_pending(pending, context)
        pending.stage, connection.state = RELAYED, AWAITING_HELLO
        if pending.sniffed or not pending.nameless:
            start_relaying(connection)
        notify_loop(context.shared)
    else:
        hand_over(connection, context)


cdef void advance_pending(Connection* connection, Context* context) noexcept nogil:
    """Goes as far as it can. The connection stays PENDING while there is more to wait for."""
    cdef Pending* pending = connection.pending
    cdef Stage stage
    while connection.state == PENDING:
        stage = pending.stage
        if stage == GREETING:
            take_greeting(connection, context)
        elif stage == REQUEST:
            take_request(connection, context)
        elif stage == JUDGING:
            judge(connection, context)
        elif stage == SNIFFING:
            take_name(connection)
        else:
            finish_dialling(connection, context)
        if pending.stage == stage and (stage == DIALLING or not read_more(connection, context)):
            break
    if connection.state == PENDING and context.now >= pending.deadline:
        if pending.stage == DIALLING:
            pending.error = ETIMEDOUT
        hand_over(connection, context)
