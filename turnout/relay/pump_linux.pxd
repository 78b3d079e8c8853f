from libc.stdint cimport uint32_t, uint64_t

from turnout.relay.pipes_linux cimport Pipe, PipePool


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

cdef void note_events(Side* side, uint32_t events) noexcept nogil
cdef void mark_broken(Side* side) noexcept nogil
cdef bint hold(Side* side, const char* data, size_t size) noexcept nogil
cdef size_t backlog(const Side* side) noexcept nogil
cdef void drop_backlog(Side* side, Scratch* scratch) noexcept nogil
cdef bint pump(Side* source, Side* sink, Scratch* scratch) noexcept nogil
