from libc.stdint cimport int64_t

from turnout.relay.connection_linux cimport Connection, Context, Entry
from turnout.relay.system_linux cimport pthread_mutex_t, pthread_t


cdef struct Queue:
    Entry* first
    Entry* last

cdef struct Worker:
    pthread_t thread
    int wake_fd
    int done_fd  # signalled when the outbox stops being empty

    pthread_mutex_t lock  # guards the next three
    Queue inbox  # connections to start or abort
    Queue outbox  # retired connections
    bint stopping

    # The thread's own.
    Queue runnable
    Queue draining
    Queue closed
    int64_t next_drain_check
    int64_t next_pipe_trim
    Context context

# These are for one other thread, which owns the worker and frees the connections it collects.
cdef Worker* start_worker(
    int done_fd, int pipes, int keepalive_idle, int64_t drain_patience
) except NULL
cdef void submit(Worker* worker, Connection* connection, bint abort) noexcept nogil
cdef Connection* collect(Worker* worker) noexcept nogil
cdef void stop_worker(Worker* worker) noexcept nogil
cdef void free_worker(Worker* worker) noexcept nogil
