# Moves bytes one way between two sockets: small messages by copying, bulk by splice.

cdef enum:
    BUFFER_SIZE = 1 << 16

# What the connections of one thread share.
cdef struct Scratch:
    PipePool pipes
    char buffer[BUFFER_SIZE]

# One socket, and the bytes on their way from it to the other: in `held` or `pipe`, never both.
cdef struct Side:
    void* connection
    int fd
    uint64_t count  # bytes taken from it; other threads read this
    char* held
    size_t held_start
    size_t held_end
    Pipe* pipe
    bint readable
    bint writable
    bint closing  # an EOF or error waits behind its data
    bint urgent  # it has sent out-of-band data, at which reads stop short and splice sticks
    bint bulk  # its last read was large
    bint ended  # nothing more will be read from it
    bint shut  # it has been sent an EOF
    bint broken

cdef enum:
    TURN_BYTES = 1 << 19  # after this many, other connections get their turn
    LEAST_CHARGE = 1 << 15  # what even the smallest read takes out of a turn
    BULK_READ = 1 << 14  # below this, copying costs less than splice's extra calls


cdef void note_events(Side* side, uint32_t events) noexcept nogil:
    if events & c.EPOLLERR:
        mark_broken(side)
    if events & c.EPOLLPRI:
        side.urgent = True
    if events & (c.EPOLLRDHUP | c.EPOLLHUP):
        side.closing = True
    if events & (c.EPOLLIN | c.EPOLLRDHUP | c.EPOLLHUP):
        side.readable = True
    if events & (c.EPOLLOUT | c.EPOLLHUP):
        side.writable = True


cdef void mark_broken(Side* side) noexcept nogil:
    # The kernel reports an error once, and from then on what looks like a clean EOF.
    side.broken = side.closing = side.readable = True


cdef bint hold(Side* side, const char* data, size_t size) noexcept nogil:
    """Keeps a copy until the other side can take it. False if there is no memory."""
    if size:
        side.held = <char*>malloc(size)
        if side.held == NULL:
            return False
        memcpy(side.held, data, size)
        side.held_end = size
    return True


cdef size_t backlog(const Side* side) noexcept nogil:
    return side.pipe.filled if side.pipe != NULL else side.held_end - side.held_start


cdef void drop_backlog(Side* side, Scratch* scratch) noexcept nogil:
    free(side.held)
    side.held = NULL
    side.held_start = side.held_end = 0
    if side.pipe != NULL:
        return_pipe(&scratch.pipes, side.pipe)
        side.pipe = NULL


cdef size_t written(Side* sink, ssize_t result) noexcept nogil:
    if result > 0:
        return result
    sink.writable = False
    if result == 0 or errno != EAGAIN:
        mark_broken(sink)
    return 0


cdef size_t send_some(Side* sink, const char* data, size_t size) noexcept nogil:
    return written(sink, c.send(sink.fd, data, size, c.MSG_NOSIGNAL | c.MSG_DONTWAIT))


cdef inline ssize_t splice(int source, int sink, size_t size) noexcept nogil:
    return c.splice(source, NULL, sink, NULL, size, c.SPLICE_F_MOVE | c.SPLICE_F_NONBLOCK)


cdef bint flush(Side* source, Side* sink, Scratch* scratch) noexcept nogil:
    """Whether the backlog is gone."""
    cdef size_t size = backlog(source)
    while size and not sink.broken:
        if not sink.writable:
            return False
        if source.pipe != NULL:
            source.pipe.filled -= written(sink, splice(source.pipe.ends[0], sink.fd, size))
        else:
            source.held_start += send_some(sink, source.held + source.held_start, size)
        size = backlog(source)
    drop_backlog(source, scratch)
    return True


cdef void note_failed_read(Side* source) noexcept nogil:
    if errno == EAGAIN and not source.broken:
        source.readable = False
    else:
        mark_broken(source)
        source.ended = True


cdef size_t read_into_pipe(Side* source) noexcept nogil:
    cdef ssize_t size = splice(source.fd, source.pipe.ends[1], PIPE_SIZE)
    if size < 0 and errno == EAGAIN and not source.closing:
        source.readable = False
        return 0
    if size < 0 and errno != EAGAIN:
        mark_broken(source)
    source.bulk = size >= BULK_READ
    if size <= 0:  # only recv can tell the end from an urgent mark
        return 0
    source.pipe.filled = size
    c.counter_add(&source.count, size)
    return size


cdef size_t copy(Side* source, Side* sink, Scratch* scratch) noexcept nogil:
    cdef ssize_t size = c.recv(source.fd, scratch.buffer, BUFFER_SIZE, c.MSG_DONTWAIT)
    cdef size_t sent = 0
    if size < 0:
        note_failed_read(source)
        return 0
    if size == 0:
        source.ended = True
        return 0
    source.bulk = size >= BULK_READ
    if size < BUFFER_SIZE and not (source.closing or source.urgent):
        source.readable = False  # a short read emptied it: no need to ask again
    if sink.broken:  # dropped, so that a peer stuck in a write gets to its read
        return size
    c.counter_add(&source.count, size)
    if sink.writable:
        sent = send_some(sink, scratch.buffer, size)
    if not hold(source, scratch.buffer + sent, size - sent):
        mark_broken(source)
        source.ended = True
    return size


cdef bint pump(Side* source, Side* sink, Scratch* scratch) noexcept nogil:
    """Takes one turn. Returns whether more could be moved at once."""
    cdef size_t moved, spent = 0
    while flush(source, sink, scratch) and source.readable and not source.ended:
        if spent >= TURN_BYTES:
            return True
        if source.bulk and not (source.urgent or sink.broken):
            source.pipe = take_pipe(&scratch.pipes)
        moved = read_into_pipe(source) if source.pipe != NULL else copy(source, sink, scratch)
        spent += max(moved, <size_t>LEAST_CHARGE)
    return False
