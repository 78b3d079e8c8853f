# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Takes an accepted connection through handshake, sniffing and dialling to the relay.

Whatever is unusual or slow is handed over, so refusals and most limits exist only in Python.
"""

from libc.errno cimport EAGAIN, EINPROGRESS, ETIMEDOUT, errno
from libc.stdint cimport uint8_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memchr, memcpy, memset
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec
from posix.unistd cimport close

from turnout.ext cimport socks
from turnout.ext.sniff cimport SNIFF_INCOMPLETE, sniff_name
from turnout.relay cimport system_linux as c
from turnout.relay.admission_linux cimport (
    GO_DIRECT,
    SNIFF,
    Ruling,
    find_true_ends,
    may_serve,
    rule_on,
)
from turnout.relay.connection_linux cimport (
    ARRIVING,
    CLOSED,
    RELAYING,
    Connection,
    Context,
    free_connection,
    new_connection,
    tune,
    watch,
)
from turnout.relay.endpoints_linux cimport Endpoint, connect_to, find_local, set_endpoint
from turnout.relay.front_linux cimport (
    DIALLING,
    GREETING,
    HANDED_OVER,
    JUDGING,
    REDIRECTED,
    RELAYED,
    REQUEST,
    SNIFFING,
    Front,
    Stage,
    Visit,
)
from turnout.relay.pump_linux cimport Side, mark_broken
from turnout.relay.queues_linux cimport push

cdef enum:
    MAX_VISITS = 512  # in progress on one worker
    MAX_UNREAD = 4096  # has room for a hello with post-quantum keys
    HANDSHAKE_TIMEOUT = 250  # milliseconds, after which Python does the waiting
    SILENCE_TIMEOUT = 20
    CONNECT = 1
    NO_PASSWORD = 0


cdef void tell_news(Front* front) noexcept nogil:
    if not c.shared_swap(&front.news_told, True):
        c.eventfd_write(front.news_fd, 1)


cdef void leave(Visit* visit, Context* context, Stage stage) noexcept nogil:
    visit.stage = stage
    context.visit_count -= 1
    if visit.earlier != NULL:
        visit.earlier.later = visit.later
    if visit.later != NULL:
        visit.later.earlier = visit.earlier
    else:
        context.latest_visit = visit.earlier


cdef void hand_over(Connection* connection, Context* context) noexcept nogil:
    c.epoll_ctl(context.epoll, c.EPOLL_CTL_DEL, connection.client.fd, NULL)
    if connection.upstream.fd >= 0:
        c.epoll_ctl(context.epoll, c.EPOLL_CTL_DEL, connection.upstream.fd, NULL)
        close(connection.upstream.fd)
    leave(connection.visit, context, HANDED_OVER)
    connection.state = CLOSED


cdef Connection* begin_visit(
    Context* context, int fd, int entrance, const Endpoint* peer
) noexcept nogil:
    """NULL if there is no memory. The caller holds the front's lock."""
    cdef Connection* connection = new_connection()
    cdef Visit* visit = <Visit*>calloc(1, sizeof(Visit))
    cdef char* unread = <char*>malloc(MAX_UNREAD)
    cdef timespec time
    if connection == NULL or visit == NULL or unread == NULL:
        free(unread)
        free(visit)
        if connection != NULL:
            free_connection(connection)
        return NULL
    connection.state, connection.visit = ARRIVING, visit
    connection.client.fd, connection.upstream.fd = fd, -1
    connection.client.held = unread
    connection.client.readable = connection.client.writable = True
    clock_gettime(CLOCK_REALTIME, &time)
    visit.started = time.tv_sec + time.tv_nsec / 1e9
    visit.entrance, visit.worker = entrance, context.index
    visit.peer = visit.client = peer[0]
    visit.deadline = context.now + HANDSHAKE_TIMEOUT
    visit.arrival.connection = connection
    visit.earlier = context.latest_visit
    if visit.earlier != NULL:
        visit.earlier.later = visit
    context.latest_visit = visit
    context.visit_count += 1
    cdef bint ours = (
        context.visit_count <= MAX_VISITS
        # No source is charged for a visit, so all of them together must fit in the room.
        and context.visit_count * c.shared_get(&context.front.workers)
        <= c.shared_get(&context.front.room)
        and may_serve(context.front, visit)
        and find_local(fd, &visit.local)
    )
    if ours and entrance == REDIRECTED:
        ours = visit.requested = find_true_ends(context.front, visit, &context.conntrack)
        visit.stage, visit.answered = JUDGING, True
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


cdef void say(Side* client, const void* message, ssize_t size) noexcept nogil:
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
    say(&connection.client, reply, 6 + bound.size)
    connection.visit.answered = True


cdef void take_greeting(Connection* connection, Context* context) noexcept nogil:
    cdef socks.Span methods
    cdef Py_ssize_t size = socks.read_greeting(unread(&connection.client), &methods)
    if size > 0 and memchr(methods.start, NO_PASSWORD, methods.size) != NULL:
        connection.client.held_start += size
        say(&connection.client, <const char*>b"\5\0", 2)
        connection.visit.stage, connection.visit.greeted = REQUEST, True
    elif size != socks.INCOMPLETE:
        hand_over(connection, context)


cdef void take_request(Connection* connection, Context* context) noexcept nogil:
    cdef Visit* visit = connection.visit
    cdef socks.Target target
    cdef int command = 0
    cdef Py_ssize_t size = socks.read_request(unread(&connection.client), &command, &target)
    if size > 0 and command == CONNECT and target.kind != socks.NAME and target.port:
        connection.client.held_start += size
        set_endpoint(&visit.target, target.host.start, target.host.size, target.port)
        visit.stage, visit.requested = JUDGING, True
    elif size != socks.INCOMPLETE:
        hand_over(connection, context)


cdef void take_name(Connection* connection) noexcept nogil:
    cdef Visit* visit = connection.visit
    cdef socks.Span data = unread(&connection.client)
    cdef int size = sniff_name(data.start, data.size, visit.name) if data.size else SNIFF_INCOMPLETE
    if size != SNIFF_INCOMPLETE:
        visit.stage, visit.sniffed, visit.name_size = JUDGING, True, size


cdef bint dial(Connection* connection, Context* context) noexcept nogil:
    cdef Visit* visit = connection.visit
    cdef int family = c.AF_INET if visit.target.size == 4 else c.AF_INET6
    cdef int fd = c.socket(family, c.SOCK_STREAM | c.SOCK_CLOEXEC | c.SOCK_NONBLOCK, 0)
    cdef unsigned int mark = <unsigned int>context.front.mark
    connection.upstream.fd = fd
    if fd < 0:
        return False
    if context.front.mark >= 0 and c.setsockopt(fd, c.SOL_SOCKET, c.SO_MARK, &mark, sizeof(mark)):
        return False
    tune(fd, context.keepalive_idle)
    if connect_to(fd, &visit.target) < 0 and errno != EINPROGRESS:
        visit.error = errno
        return False
    visit.stage, visit.deadline = DIALLING, context.now + context.connect_patience
    return watch(&connection.upstream, context)


cdef void judge(Connection* connection, Context* context) noexcept nogil:
    cdef Visit* visit = connection.visit
    c.pthread_rwlock_rdlock(&context.front.lock)  # not even a SYN may follow replaced rules
    cdef Ruling ruling = rule_on(context.front, visit)
    cdef bint dialled = ruling == GO_DIRECT and dial(connection, context)
    c.pthread_rwlock_unlock(&context.front.lock)
    if ruling == SNIFF:
        if not visit.answered:
            grant(connection)
        visit.stage, visit.deadline = SNIFFING, context.now + SILENCE_TIMEOUT
    elif not dialled:
        hand_over(connection, context)


cdef bint publish(Visit* visit, Front* front) noexcept nogil:
    """Makes it a flow that the next reload will find, unless one has just changed its route."""
    c.pthread_rwlock_rdlock(&front.lock)
    cdef bint direct = rule_on(front, visit) == GO_DIRECT
    if direct:
        c.shared_add(&front.room, -1)
        c.pthread_mutex_lock(&front.arrivals_lock)
        push(&front.arrivals, &visit.arrival)
        c.pthread_mutex_unlock(&front.arrivals_lock)
    c.pthread_rwlock_unlock(&front.lock)
    return direct


cdef void finish_dialling(Connection* connection, Context* context) noexcept nogil:
    cdef Visit* visit = connection.visit
    cdef c.socklen_t size = sizeof(visit.error)
    if connection.upstream.broken:
        c.getsockopt(connection.upstream.fd, c.SOL_SOCKET, c.SO_ERROR, &visit.error, &size)
        hand_over(connection, context)
    elif not connection.upstream.writable:
        return
    elif publish(visit, context.front):
        c.counter_add(&connection.client.count, unread(&connection.client).size)
        if not visit.answered:
            grant(connection)
        leave(visit, context, RELAYED)
        connection.state = RELAYING
        tell_news(context.front)
    else:
        hand_over(connection, context)


cdef void advance_visit(Connection* connection, Context* context) noexcept nogil:
    """Goes as far as it can. The connection stays ARRIVING while there is more to wait for."""
    cdef Visit* visit = connection.visit
    cdef Stage stage
    while connection.state == ARRIVING:
        stage = visit.stage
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
        if visit.stage == stage and (stage == DIALLING or not read_more(connection, context)):
            break
    if connection.state == ARRIVING and context.now >= visit.deadline:
        if visit.stage == DIALLING:
            visit.error = ETIMEDOUT
        hand_over(connection, context)
