# One worker's pipes for splice. A connection borrows one only while bytes are in it.

cdef enum:
    PIPE_SIZE = 1 << 20
    SMALLEST_USEFUL_PIPE = 1 << 16

cdef struct Pipe:
    int ends[2]
    size_t filled
    Pipe* next

cdef struct PipePool:
    Pipe* spare
    int allowance  # how many more may be opened


cdef void close_pipe(PipePool* pool, Pipe* pipe) noexcept nogil:
    close(pipe.ends[0])
    close(pipe.ends[1])
    free(pipe)
    pool.allowance += 1


cdef Pipe* take_pipe(PipePool* pool) noexcept nogil:
    """An empty pipe, or NULL if none can be had."""
    cdef Pipe* pipe = pool.spare
    if pipe != NULL:
        pool.spare = pipe.next
        return pipe
    if pool.allowance == 0:
        return NULL
    pipe = <Pipe*>calloc(1, sizeof(Pipe))
    if pipe == NULL or c.pipe2(pipe.ends, c.O_CLOEXEC | c.O_NONBLOCK) < 0:
        free(pipe)
        return NULL
    pool.allowance -= 1
    # A user who is over the kernel's quota gets tiny pipes, which are slower than copying.
    if (
        c.fcntl(pipe.ends[0], c.F_SETPIPE_SZ, <int>PIPE_SIZE) < 0
        and c.fcntl(pipe.ends[0], c.F_GETPIPE_SZ) < SMALLEST_USEFUL_PIPE
    ):
        close_pipe(pool, pipe)
        return NULL
    return pipe


cdef void empty_pipe(Pipe* pipe) noexcept nogil:
    """Discards its bytes. Closing it is worse: over the quota, there would be no other."""
    cdef char waste[16384]
    cdef ssize_t size = 1
    while pipe.filled and size > 0:
        size = read(pipe.ends[0], waste, sizeof(waste))
        if size > 0:
            pipe.filled -= size


cdef void return_pipe(PipePool* pool, Pipe* pipe) noexcept nogil:
    empty_pipe(pipe)
    if pipe.filled:  # one connection's bytes must never reach another
        close_pipe(pool, pipe)
    else:
        pipe.next = pool.spare
        pool.spare = pipe


cdef void close_spare_pipes(PipePool* pool) noexcept nogil:
    while pool.spare != NULL:
        close_pipe(pool, take_pipe(pool))


cdef void keep_one_spare_pipe(PipePool* pool) noexcept nogil:
    """Held ahead of need, since the user's other programs may use up the quota meanwhile."""
    cdef Pipe* kept = take_pipe(pool)
    close_spare_pipes(pool)
    if kept != NULL:
        return_pipe(pool, kept)
