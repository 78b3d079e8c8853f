from libc.stdint cimport int64_t

from turnout.relay.connection_linux cimport Connection, Context
from turnout.relay.front_linux cimport Front
from turnout.relay.queues_linux cimport Queue
from turnout.relay.system_linux cimport pthread_mutex_t, pthread_t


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
    int64_t next_visit_check
    Context context

# These are for one other thread, which owns the worker and frees the connections it collects.
cdef Worker* start_worker(int index, Front* front, int done_fd, int pipes) except NULL
cdef void submit(Worker* worker, Connection* connection, bint abort) noexcept nogil
cdef Queue collect(Worker* worker) noexcept nogil
cdef void stop_worker(Worker* worker) noexcept nogil
cdef void free_worker(Worker* worker) noexcept nogil
