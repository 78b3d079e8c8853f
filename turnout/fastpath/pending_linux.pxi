# Takes an accepted connection through handshake, sniffing and dialling to the relay.
#
# Whatever is unusual or slow is handed over, so refusals and most limits exist only in Python.

cdef enum:
    MAX_PENDING = 512  # in progress on one worker
    MAX_UNREAD = 4096  # has room for a hello with post-quantum keys
    HANDSHAKE_TIMEOUT = 250  # milliseconds, after which Python does the waiting
    SILENCE_TIMEOUT = 20
    FALLBACK_TIMEOUT = 250  # for a dial, where Python has other ways to try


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
    end_pending(connection.pending, context)
    connection.pending.stage, connection.state = HANDED_OVER, CLOSED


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


cdef void follow(Connection* connection, Context* context, Heard heard, Stage then) noexcept nogil:
    if heard == UNDERSTOOD:
        connection.pending.stage = then
    elif heard == UNUSUAL:
        hand_over(connection, context)


cdef void take_name(Connection* connection) noexcept nogil:
    cdef Pending* pending = connection.pending
    cdef socks.Span data = unread(&connection.client)
    cdef int size = SNIFF_INCOMPLETE
    if data.size:
        size = sniff_name(data.start, data.size, pending.name)
    if size != SNIFF_INCOMPLETE:
        pending.stage, pending.sniffed, pending.name_size = JUDGING, True, size


cdef bint needs_hello(const Pending* pending) noexcept nogil:
    return pending.nameless and not (pending.sniffed or pending.way.node)


cdef bint may_have_name(socks.Span first) noexcept nogil:
    cdef char[SNIFF_NAME_SIZE] name
    return first.size > 0 and sniff_name(first.start, first.size, name) != SNIFF_NO_NAME


cdef bint dial(Connection* connection, Context* context, const Login* login) noexcept nogil:
    cdef Pending* pending = connection.pending
    cdef Endpoint remote = pending.way.address if pending.by_name else pending.target
    remote.port = pending.target.port
    if pending.way.node:
        set_endpoint(&remote, <const uint8_t*>b"\x7f\0\0\1", 4, pending.way.outlet_port)
    cdef int on = 1, family = c.AF_INET if remote.size == 4 else c.AF_INET6
    cdef int fd = c.socket(family, c.SOCK_STREAM | c.SOCK_CLOEXEC | c.SOCK_NONBLOCK, 0)
    cdef unsigned int mark = <unsigned int>context.shared.mark
    connection.upstream.fd = fd
    if fd < 0:
        return False
    if context.shared.mark >= 0 and c.setsockopt(fd, c.SOL_SOCKET, c.SO_MARK, &mark, sizeof(mark)):
        return False
    if pending.way.node:  # no peer vanishes on loopback
        c.setsockopt(fd, c.IPPROTO_TCP, c.TCP_NODELAY, &on, sizeof(on))
    else:
        tune(fd, context.keepalive_idle)
    if connect_to(fd, &remote) < 0 and errno != EINPROGRESS:
        pending.error = errno
        return False
    if pending.way.node and not ask_outlet(connection, login):
        return False
    pending.stage = DIALLING
    pending.deadline = context.now + (
        FALLBACK_TIMEOUT if pending.way.has_fallback else context.connect_patience
    )
    return watch(&connection.upstream, context)


cdef void judge(Connection* connection, Context* context) noexcept nogil:
    cdef Pending* pending = connection.pending
    cdef Login login
    c.pthread_rwlock_rdlock(&context.shared.lock)  # not even a SYN may follow replaced rules
    cdef Decision decision = decide(context.shared, pending, context.now, &login)
    if decision == DIAL and needs_hello(pending) and may_have_name(unread(&connection.client)):
        decision = ASK_PYTHON  # which reads it before it dials
    cdef bint dialled = decision == DIAL and dial(connection, context, &login)
    c.pthread_rwlock_unlock(&context.shared.lock)
    if decision == SNIFF:
        if not pending.answered:
            grant(connection)
        pending.stage, pending.deadline = SNIFFING, context.now + SILENCE_TIMEOUT
    elif not dialled:
        hand_over(connection, context)


cdef bint publish(Pending* pending, Shared* shared) noexcept nogil:
    """Makes it a flow that the next reload will find, unless there has just been one."""
    c.pthread_rwlock_rdlock(&shared.lock)
    cdef bint holds = still_holds(shared, pending)
    if holds:
        c.shared_add(&shared.room, -1)
        c.pthread_mutex_lock(&shared.new_flows_lock)
        push(&shared.new_flows, &pending.new_flow)
        c.pthread_mutex_unlock(&shared.new_flows_lock)
    c.pthread_rwlock_unlock(&shared.lock)
    return holds


cdef void start_relaying(Connection* connection) noexcept nogil:
    c.counter_add(&connection.client.count, unread(&connection.client).size)
    connection.state = RELAYING


cdef void await_hello(Connection* connection, Context* context) noexcept nogil:
    """Holds back the client's first bytes. If they may have a name, the loop gets both sockets."""
    cdef Side* client = &connection.client
    cdef ssize_t size
    if client.readable and not unread(client).size:
        size = c.recv(client.fd, client.held, MAX_UNREAD, 0)
        client.held_start, client.held_end = 0, max(size, 0)
        if size < 0:
            note_failed_read(client)
        elif 0 < size < MAX_UNREAD and not (client.closing or client.urgent):
            client.readable = False
    cdef socks.Span first = unread(client)
    if may_have_name(first):
        c.epoll_ctl(context.epoll, c.EPOLL_CTL_DEL, client.fd, NULL)
        c.epoll_ctl(context.epoll, c.EPOLL_CTL_DEL, connection.upstream.fd, NULL)
        connection.pending.stage, connection.state = RETURNED, CLOSED
    elif first.size or client.readable or connection.upstream.readable:
        start_relaying(connection)


cdef void finish_dialling(Connection* connection, Context* context) noexcept nogil:
    cdef Pending* pending = connection.pending
    cdef c.socklen_t size = sizeof(pending.error)
    cdef Heard heard = UNDERSTOOD if connection.upstream.writable else NOT_YET
    if connection.upstream.broken:
        c.getsockopt(connection.upstream.fd, c.SOL_SOCKET, c.SO_ERROR, &pending.error, &size)
        heard = UNUSUAL
    elif pending.way.node:
        heard = take_outlet_reply(connection)
    if heard == NOT_YET:
        return
    if heard == UNDERSTOOD and publish(pending, context.shared):
        if not pending.answered:
            grant(connection)
        end_pending(pending, context)
        pending.stage, connection.state = RELAYED, AWAITING_HELLO
        if not needs_hello(pending):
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
            follow(connection, context, take_greeting(connection), REQUEST)
        elif stage == REQUEST:
            follow(connection, context, take_request(connection), JUDGING)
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
