# The table in which the loop leaves its verdicts for the workers to repeat. See `leases.py`.

cdef enum:
    LEASE_SLOTS = 2048
    LEASE_PROBES = 4
    MAX_KEY = 288
    MAX_LOGIN = 96

# How a connection is dialled. All zeros: directly, to the address that it asked for.
cdef struct Way:
    int node  # a number that the acceptor has given to its name, or 0
    uint16_t outlet_port
    Endpoint address  # in place of a name, unless its size is 0
    bint was_resolved  # the rules needed that address
    bint has_fallback  # Python may succeed where this fails

cdef struct Login:
    int size
    uint8_t data[MAX_LOGIN]

cdef struct Key:
    int size
    uint8_t data[MAX_KEY]

cdef struct Lease:
    uint64_t epoch
    int64_t until
    Way way
    Login login
    Key key

cdef struct Leases:
    pthread_mutex_t lock
    uint64_t epoch  # a lease from an earlier one is void
    Lease slots[LEASE_SLOTS]


cdef inline void add_to_key(Key* key, const void* data, int size) noexcept nogil:
    memcpy(key.data + key.size, data, size)
    key.size += size


cdef void make_action_key(Key* key, uint32_t action) noexcept nogil:
    key.size, key.data[0] = 1, b"A"
    add_to_key(key, &action, sizeof(action))


cdef void make_name_key(
    Key* key, const Endpoint* client, const char* name, int name_size, uint16_t port
) noexcept nogil:
    key.size, key.data[0], key.data[1] = 2, b"N", client.size
    add_to_key(key, client.address, client.size)
    add_to_key(key, &port, sizeof(port))
    add_to_key(key, name, name_size)


cdef void make_flow_key(Key* key, const Endpoint* client, const Endpoint* target) noexcept nogil:
    key.size, key.data[0] = 1, b"F"
    add_to_key(key, client.address, client.size)
    add_to_key(key, &client.port, sizeof(client.port))
    add_to_key(key, target.address, target.size)
    add_to_key(key, &target.port, sizeof(target.port))


cdef uint32_t digest_of(const uint8_t* data, size_t size) noexcept nogil:
    cdef uint32_t digest = 2166136261U  # FNV-1a
    cdef size_t at
    for at in range(size):
        digest = (digest ^ data[at]) * 16777619U
    return digest


cdef inline bint has_key(const Lease* lease, const Key* key) noexcept nogil:
    return lease.key.size == key.size and memcmp(lease.key.data, key.data, key.size) == 0


cdef Lease* slot_for(Leases* leases, const Key* key) noexcept nogil:
    """The one that has the key, or else the one that would be missed least."""
    cdef uint32_t first = digest_of(key.data, key.size)
    cdef int step
    cdef Lease* chosen = NULL
    cdef Lease* slot
    for step in range(LEASE_PROBES):
        slot = &leases.slots[(first + step) % LEASE_SLOTS]
        if has_key(slot, key):
            return slot
        if chosen == NULL or slot.epoch < chosen.epoch:
            chosen = slot
        elif slot.epoch == chosen.epoch and slot.until < chosen.until:
            chosen = slot
    return chosen


cdef void put_lease(Leases* leases, Lease* lease) noexcept nogil:
    c.pthread_mutex_lock(&leases.lock)
    lease.epoch = leases.epoch
    slot_for(leases, &lease.key)[0] = lease[0]
    c.pthread_mutex_unlock(&leases.lock)


cdef bint use_lease(
    Leases* leases, const Key* key, int64_t now, Way* way, Login* login
) noexcept nogil:
    c.pthread_mutex_lock(&leases.lock)
    cdef Lease* slot = slot_for(leases, key)
    cdef bint holds = has_key(slot, key) and slot.epoch == leases.epoch and now < slot.until
    if holds:
        way[0], login[0] = slot.way, slot.login
        if key.data[0] == b"F":  # it was for one connection
            slot.until = 0
    c.pthread_mutex_unlock(&leases.lock)
    return holds


cdef void revoke_leases(Leases* leases) noexcept nogil:
    c.pthread_mutex_lock(&leases.lock)
    leases.epoch += 1
    c.pthread_mutex_unlock(&leases.lock)
