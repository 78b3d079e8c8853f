# The state that the workers share with the loop, and that of a connection being set up.

cdef enum:
    MAX_LISTENERS = 8
    NAMED_SLOTS = 1 << 19

cdef enum:  # the values of `interface.Ingress`
    SOCKS
    REDIRECTED
    HTTP
    MIXED
    INGRESSES

cdef enum:  # the values of `interface.Access`
    NOBODY
    LOOPBACK
    ANYBODY

cdef enum:
    PORT_SNIFFED = 1
    PORT_OWN = 2
    PORT_TAKES_NAMES = 4  # a name may go to a node with no more ado

cdef struct Listener:
    int fd  # of a listening socket, or -1
    int ingress
    int error  # why a worker has stopped accepting there

cdef struct Shared:
    pthread_rwlock_t lock  # a worker holds it from a decision to the act; it guards this group
    void* classifier  # NULL while every flow is Python's
    uint32_t generation  # of the rules
    uint32_t direct_rule  # any rule whose action is direct
    int64_t mark  # or -1
    uint32_t redirect_mark
    uint32_t mark_mask
    uint8_t ports[1 << 16]
    uint8_t stand_ins[2][2][16]  # for IPv4 and IPv6, the first address and the last
    int access[INGRESSES]
    Listener listeners[MAX_LISTENERS]

    Leases leases

    pthread_mutex_t new_flows_lock
    Queue new_flows  # connections that have become flows

    # Atomic.
    uint8_t named[NAMED_SLOTS]  # how many addresses with known names fall in each slot
    int room  # how many more flows may open before Python has caught up
    int notified
    int workers
    int load  # the connections of all workers

    int notify_fd  # signalled when there is something that Python may collect at leisure
    int descriptor_ceiling  # atomic; descriptors from this number on are not for connections

cdef enum Stage:
    GREETING
    REQUEST
    JUDGING
    SNIFFING
    DIALLING
    RELAYED
    HANDED_OVER
    RETURNED  # it is a flow already, whose hello the loop must check

# A connection that a worker accepted.
cdef struct Pending:
    Stage stage
    int ingress
    int worker
    bint greeted  # the SOCKS greeting has been answered
    bint requested  # `target` is known
    bint by_name  # `name` is the target, which has only a port
    bint was_expected  # the loop had judged it
    bint answered  # the client believes that it is connected
    bint sniffed
    bint nameless  # a name could have changed the route, and none was found
    int error  # why dialling failed
    uint32_t generation  # of the rules that it was dialled by
    Way way
    int reply_size
    uint8_t reply[32]  # from the outlet
    int64_t deadline
    double started
    Endpoint peer
    Endpoint client  # differs from the peer if NAT has moved its port
    Endpoint local
    Endpoint target
    int name_size
    char name[SNIFF_NAME_SIZE]
    Entry new_flow
    # Its worker's list of those that are neither relayed nor handed over yet.
    Pending* earlier
    Pending* later
