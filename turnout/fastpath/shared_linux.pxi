# What the workers share so as to take connections in without Python.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from turnout.ext.sniff cimport SNIFF_NAME_SIZE
from turnout.relay.endpoints_linux cimport Endpoint
from turnout.relay.queues_linux cimport Entry, Queue
from turnout.relay.system_linux cimport pthread_mutex_t, pthread_rwlock_t


cdef enum:
    MAX_DOORS = 8
    NAMED_SLOTS = 1 << 19

cdef enum:  # the values of `intake.Entrance`
    SOCKS
    REDIRECTED
    ENTRANCES

cdef enum:  # the values of `intake.Access`
    NOBODY
    LOOPBACK
    ANYBODY

cdef enum:
    PORT_SNIFFED = 1
    PORT_OWN = 2

cdef struct Door:
    int fd  # of a listening socket, or -1
    int entrance
    int error  # why a worker has stopped accepting there

cdef struct Front:
    pthread_rwlock_t lock  # a worker holds it from a decision to the act; it guards this group
    void* classifier  # NULL while every flow is Python's
    uint32_t direct_rule  # any rule whose action is direct
    int64_t mark  # or -1
    uint32_t redirect_mark
    uint32_t mark_mask
    uint8_t ports[1 << 16]
    int access[ENTRANCES]
    Door doors[MAX_DOORS]

    pthread_mutex_t arrivals_lock
    Queue arrivals  # connections that have become flows

    # Atomic.
    uint8_t named[NAMED_SLOTS]  # how many addresses with known names fall in each slot
    int room  # how many more flows may open before Python has caught up
    int news_told
    int workers
    int load  # the connections of all workers

    int news_fd  # signalled when there is something that Python may collect at leisure
    int descriptor_ceiling  # atomic; descriptors from this number on are not for connections

cdef enum Stage:
    GREETING
    REQUEST
    JUDGING
    SNIFFING
    DIALLING
    RELAYED
    HANDED_OVER

# A connection that a worker accepted.
cdef struct Visit:
    Stage stage
    int entrance
    int worker
    bint greeted  # the SOCKS greeting has been answered
    bint requested  # `target` is known
    bint answered  # the client believes that it is connected
    bint sniffed
    bint nameless  # a name could have changed the route, and none was found
    int error  # why dialling failed
    int64_t deadline
    double started
    Endpoint peer
    Endpoint client  # differs from the peer if NAT has moved its port
    Endpoint local
    Endpoint target
    int name_size
    char name[SNIFF_NAME_SIZE]
    Entry arrival
    # Its worker's list of those that are neither relayed nor handed over yet.
    Visit* earlier
    Visit* later
