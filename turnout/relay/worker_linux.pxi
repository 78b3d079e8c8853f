# A thread that drives connections from edge-triggered epoll, and never takes the GIL.
#
# `start_worker` and the functions after it are for one other thread, which owns the worker and
# frees the connections that it collects.

cdef struct Worker:
    pthread_t thread
    int wake_fd
    int done_fd  # signalled when something in the outbox cannot wait

    pthread_mutex_t lock  # guards the next four
    Queue inbox  # connections to start or abort
    Queue outbox  # retired connections
    bint done_told
    bint stopping

    # The thread's own.
    Queue runnable
    Queue draining
    Queue closed
    int64_t next_drain_check
    int64_t next_pipe_trim
    int64_t next_deadline_check
    Context context

cdef enum:
    EVENTS_PER_ROUND = 256
    DRAIN_CHECK_INTERVAL = 20  # milliseconds
    PIPE_TRIM_INTERVAL = 1000
    DEADLINE_INTERVAL = 10
    ACCEPTS_PER_ROUND = 8


cdef bint read_inbox(Worker* worker) noexcept nogil:
    """Returns whether the worker was told to stop."""
    cdef Connection* connection
    cdef bint abort, stopping
    while True:
        c.pthread_mutex_lock(&worker.lock)
        connection = <Connection*>pop(&worker.inbox)
        abort = connection != NULL and connection.abort_wanted
        stopping = worker.stopping
        c.pthread_mutex_unlock(&worker.lock)
        if connection == NULL:
            return stopping
        if connection.state == JOINED and not connection.runnable.queued:
            add_load(&worker.context, 1)
        if abort:
            abort_connection(connection, &worker.context)
        push(&worker.runnable, &connection.runnable)


cdef void accept_some(Worker* worker, int listener) noexcept nogil:
    cdef Connection* connection
    for _ in range(ACCEPTS_PER_ROUND):
        connection = accept_next(&worker.context, listener)
        if connection == NULL:
            return
        push(&worker.runnable, &connection.runnable)


cdef void give_turns(Worker* worker) noexcept nogil:
    cdef Queue turns = take_all(&worker.runnable)
    cdef Connection* connection
    while turns.first != NULL:
        connection = <Connection*>pop(&turns)
        if connection.state == PENDING:
            advance_pending(connection, &worker.context)
        if connection.state == AWAITING_HELLO:
            await_hello(connection, &worker.context)
        if advance(connection, &worker.context):
            push(&worker.runnable, &connection.runnable)
        elif connection.state == DRAINING:
            push(&worker.draining, &connection.draining)
        elif connection.state == CLOSED:
            push(&worker.closed, &connection.closed)


cdef void retire_closed(Worker* worker) noexcept nogil:
    cdef Queue closed = take_all(&worker.closed)
    cdef Connection* connection
    cdef bint announce = False, notify = False
    if closed.first == NULL:
        return
    c.pthread_mutex_lock(&worker.lock)
    while closed.first != NULL:
        connection = <Connection*>pop(&closed)
        # One that is still in a queue must not be freed. Its turn there brings it back here.
        if not (connection.inbox.queued or connection.draining.queued):
            connection.retired = True
            add_load(&worker.context, -1)
            if connection.pending != NULL and connection.pending.stage == RELAYED:
                notify = True
            elif not worker.done_told:
                announce = worker.done_told = True
            push(&worker.outbox, &connection.closed)
    c.pthread_mutex_unlock(&worker.lock)
    if announce:
        c.eventfd_write(worker.done_fd, 1)
    if notify:
        notify_loop(worker.context.shared)


cdef int64_t milliseconds() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1000 + time.tv_nsec // 1000000


cdef void wake_overdue(Worker* worker, bint stopping) noexcept nogil:
    cdef Pending* pending = worker.context.latest_pending
    while pending != NULL:
        if stopping:
            pending.deadline = 0
        if worker.context.now >= pending.deadline:
            push(&worker.runnable, &(<Connection*>pending.new_flow.connection).runnable)
        pending = pending.earlier


cdef void run_timers(Worker* worker, bint stopping) noexcept nogil:
    cdef Connection* connection
    cdef int64_t now = worker.context.now
    if stopping or now >= worker.next_deadline_check:
        worker.next_deadline_check = now + DEADLINE_INTERVAL
        wake_overdue(worker, stopping)
    if stopping or now >= worker.next_drain_check:
        worker.next_drain_check = now + DRAIN_CHECK_INTERVAL
        while worker.draining.first != NULL:
            connection = <Connection*>pop(&worker.draining)
            push(&worker.runnable, &connection.runnable)
    if now >= worker.next_pipe_trim:
        worker.next_pipe_trim = now + PIPE_TRIM_INTERVAL
        keep_one_spare_pipe(&worker.context.scratch.pipes)


cdef int wait_time(Worker* worker) noexcept nogil:
    if worker.runnable.first != NULL:
        return 0
    if worker.context.latest_pending != NULL:
        return <int>(worker.next_deadline_check - worker.context.now)
    if worker.draining.first != NULL:
        return <int>(worker.next_drain_check - worker.context.now)
    if worker.context.scratch.pipes.spare != NULL and worker.context.scratch.pipes.spare.next:
        return <int>(worker.next_pipe_trim - worker.context.now)
    return -1


cdef void* run(void* argument) noexcept nogil:
    cdef Worker* worker = <Worker*>argument
    cdef c.epoll_event events[EVENTS_PER_ROUND]
    cdef bint stopping = False
    cdef Side* side
    cdef int i, count
    while not stopping:
        count = c.epoll_wait(worker.context.epoll, events, EVENTS_PER_ROUND, wait_time(worker))
        worker.context.now = milliseconds()
        for i in range(count):
            side = <Side*>events[i].data.ptr
            if side == NULL:
                stopping = read_inbox(worker)
            elif <size_t>side <= MAX_LISTENERS:
                accept_some(worker, <size_t>side - 1)
            else:
                note_events(side, events[i].events)
                push(&worker.runnable, &(<Connection*>side.connection).runnable)
        run_timers(worker, stopping)
        give_turns(worker)
        retire_closed(worker)
    return NULL


cdef int launch(Worker* worker) noexcept nogil:
    """Returns zero or an error number."""
    cdef c.epoll_event wake
    cdef sigset_t every_signal, previous
    cdef int error
    worker.context.epoll = c.epoll_create1(c.EPOLL_CLOEXEC)
    worker.wake_fd = c.eventfd(0, c.EFD_CLOEXEC | c.EFD_NONBLOCK)
    if worker.context.epoll < 0 or worker.wake_fd < 0:
        return errno
    wake.events = c.EPOLLIN | c.EPOLLET  # each write is an edge, so it never needs reading
    wake.data.ptr = NULL
    if c.epoll_ctl(worker.context.epoll, c.EPOLL_CTL_ADD, worker.wake_fd, &wake) < 0:
        return errno
    # The thread inherits the mask. Splice has no flag against SIGPIPE.
    sigfillset(&every_signal)
    c.pthread_sigmask(SIG_SETMASK, &every_signal, &previous)
    error = c.pthread_create(&worker.thread, NULL, run, worker)
    c.pthread_sigmask(SIG_SETMASK, &previous, NULL)
    if error == 0:
        c.pthread_setname_np(worker.thread, "turnout-relay")
    return error


cdef Worker* start_worker(int index, Shared* shared, int done_fd, int pipes) except NULL:
    cdef Worker* worker = <Worker*>calloc(1, sizeof(Worker))
    if worker == NULL:
        raise MemoryError()
    worker.done_fd, worker.context.conntrack = done_fd, -1
    worker.context.scratch.pipes.allowance = pipes
    worker.context.keepalive_idle = interface.KEEPALIVE_IDLE
    worker.context.drain_patience = round(interface.DRAIN_TIMEOUT * 1000)
    worker.context.connect_patience = round(interface.CONNECT_TIMEOUT * 1000)
    worker.context.index, worker.context.shared = index, shared
    c.pthread_mutex_init(&worker.lock, NULL)
    keep_one_spare_pipe(&worker.context.scratch.pipes)
    cdef int error = launch(worker)
    if error:
        free_worker(worker)
        raise OSError(error, os.strerror(error))
    return worker


cdef void submit(Worker* worker, Connection* connection, bint abort) noexcept nogil:
    """Hands over a new connection, or asks for the end of one that is not yet collected."""
    cdef bint wake = False
    c.pthread_mutex_lock(&worker.lock)
    if not connection.retired:
        wake = worker.inbox.first == NULL
        connection.abort_wanted |= abort
        push(&worker.inbox, &connection.inbox)
    c.pthread_mutex_unlock(&worker.lock)
    if wake:
        c.eventfd_write(worker.wake_fd, 1)


cdef Queue collect(Worker* worker) noexcept nogil:
    """The connections retired since the last call."""
    c.pthread_mutex_lock(&worker.lock)
    cdef Queue retired = take_all(&worker.outbox)
    worker.done_told = False
    c.pthread_mutex_unlock(&worker.lock)
    return retired


cdef void stop_worker(Worker* worker) noexcept nogil:
    """Waits for the thread to end. Every connection aborted beforehand can then be collected."""
    c.pthread_mutex_lock(&worker.lock)
    worker.stopping = True
    c.pthread_mutex_unlock(&worker.lock)
    c.eventfd_write(worker.wake_fd, 1)
    c.pthread_join(worker.thread, NULL)


cdef void free_worker(Worker* worker) noexcept nogil:
    close_spare_pipes(&worker.context.scratch.pipes)
    if worker.context.conntrack >= 0:
        close(worker.context.conntrack)
    close(worker.wake_fd)
    close(worker.context.epoll)
    c.pthread_mutex_destroy(&worker.lock)
    free(worker)
