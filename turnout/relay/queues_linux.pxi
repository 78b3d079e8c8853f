# Queues of connections that need no memory of their own.

# A connection's place in one queue.
cdef struct Entry:
    Entry* next
    void* connection
    bint queued

cdef struct Queue:
    Entry* first
    Entry* last


cdef inline void push(Queue* queue, Entry* entry) noexcept nogil:
    if entry.queued:
        return
    entry.queued = True
    entry.next = NULL
    if queue.first == NULL:
        queue.first = entry
    else:
        queue.last.next = entry
    queue.last = entry


cdef inline void* pop(Queue* queue) noexcept nogil:
    cdef Entry* entry = queue.first
    if entry == NULL:
        return NULL
    queue.first = entry.next
    entry.queued = False
    return entry.connection


cdef inline Queue take_all(Queue* queue) noexcept nogil:
    cdef Queue taken = queue[0]
    queue.first = NULL
    return taken
