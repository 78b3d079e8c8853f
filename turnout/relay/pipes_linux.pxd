cdef enum:
    PIPE_SIZE = 1 << 20

cdef struct Pipe:
    int ends[2]
    size_t filled
    Pipe* next

cdef struct PipePool:
    Pipe* spare
    int allowance  # how many more may be opened

cdef Pipe* take_pipe(PipePool* pool) noexcept nogil
cdef void return_pipe(PipePool* pool, Pipe* pipe) noexcept nogil
cdef void close_spare_pipes(PipePool* pool) noexcept nogil
cdef void keep_one_spare_pipe(PipePool* pool) noexcept nogil
