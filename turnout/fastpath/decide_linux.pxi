# Finds the flows that a lease or the classifier alone settles. It must agree with `Judge`.
#
# Whoever calls these functions holds the shared lock.

cdef enum Decision:
    DIAL
    SNIFF
    ASK_PYTHON


cdef uint8_t* named_slot(Shared* shared, const uint8_t* address, size_t size) noexcept nogil:
    """Addresses may share a slot, which only sends more flows to Python."""
    return &shared.named[digest_of(address, size) % NAMED_SLOTS]


cdef bint may_serve(const Shared* shared, const Pending* pending) noexcept nogil:
    cdef int access = shared.access[pending.ingress]
    return access == ANYBODY or access == LOOPBACK and is_loopback(&pending.peer)


cdef bint find_true_ends(const Shared* shared, Pending* pending, int* conntrack) noexcept nogil:
    """False unless our own firewall rules redirected the connection."""
    cdef Ends accepted, origin
    cdef uint32_t mark = 0
    if shared.classifier == NULL:
        return False
    if conntrack[0] < 0:
        conntrack[0] = c.socket(c.AF_NETLINK, c.SOCK_RAW | c.SOCK_CLOEXEC, c.NETLINK_NETFILTER)
    accepted.address_size = pending.peer.size
    memcpy(accepted.source, pending.peer.address, 16)
    memcpy(accepted.destination, pending.local.address, 16)
    accepted.source_port, accepted.destination_port = pending.peer.port, pending.local.port
    if not find_origin(conntrack[0], &accepted, &origin, &mark):
        return False
    set_endpoint(&pending.client, origin.source, origin.address_size, origin.source_port)
    set_endpoint(&pending.target, origin.destination, origin.address_size, origin.destination_port)
    return mark & shared.mark_mask == shared.redirect_mark


cdef bint is_plain(Shared* shared, const Pending* pending) noexcept nogil:
    """Whether nothing but the rules and the leases has a say."""
    cdef bint may_be_here = pending.by_name or reaches_loopback(&pending.target)
    return (
        shared.classifier != NULL
        and may_serve(shared, pending)
        and c.shared_get(&shared.room) > 0
        and pending.target.port != 0
        and not shared.ports[pending.target.port] & PORT_OWN
        and (is_loopback(&pending.peer) or not may_be_here)
    )


cdef bint goes_to_named_address(Shared* shared, const Pending* pending) noexcept nogil:
    if pending.by_name or pending.was_expected:
        return False
    return c.shared_get_byte(named_slot(shared, pending.target.address, pending.target.size))


cdef bint is_stand_in(const Shared* shared, const Endpoint* target) noexcept nogil:
    cdef int family = target.size == 16
    return (
        memcmp(target.address, shared.stand_ins[family][0], target.size) >= 0
        and memcmp(target.address, shared.stand_ins[family][1], target.size) <= 0
    )


cdef void describe(const Pending* pending, FlowFacts* facts) noexcept nogil:
    memset(facts, 0, sizeof(FlowFacts))
    facts.known = FACT_ADDRESS | FACT_PORT | FACT_TRANSPORT | FACT_SOURCE | FACT_SOURCE_PORT
    facts.unknown = FACT_NAME | FACT_MAC | FACT_OWNER | FACT_PROTOCOL
    memcpy(facts.address, pending.target.address, 16)
    memcpy(facts.source, pending.client.address, 16)
    facts.address_size, facts.source_size = pending.target.size, pending.client.size
    facts.transport, facts.port = TRANSPORT_TCP, pending.target.port
    facts.source_port = pending.client.port


cdef inline bint classify(Shared* shared, const FlowFacts* facts, Outcome* outcome) noexcept nogil:
    return (<NativeClassifier>shared.classifier).decide(facts, outcome, NULL) == JUDGED


cdef inline uint32_t action_of(Shared* shared, uint32_t rule) noexcept nogil:
    return (<NativeClassifier>shared.classifier).actions[rule]


cdef Decision follow_rule(
    Shared* shared, Pending* pending, const FlowFacts* facts, int64_t now, Login* login
) noexcept nogil:
    cdef Outcome outcome
    cdef Key key
    if not classify(shared, facts, &outcome) or outcome.needs:
        return ASK_PYTHON
    if action_of(shared, outcome.rule) == action_of(shared, shared.direct_rule):
        return ASK_PYTHON if pending.by_name else DIAL
    make_action_key(&key, action_of(shared, outcome.rule))
    return DIAL if use_lease(&shared.leases, &key, now, &pending.way, login) else ASK_PYTHON


cdef Decision decide_by_name(
    Shared* shared, Pending* pending, int64_t now, Login* login
) noexcept nogil:
    cdef FlowFacts facts
    cdef Key key
    cdef int size = pending.name_size
    make_name_key(&key, &pending.client, pending.name, size, pending.target.port)
    if use_lease(&shared.leases, &key, now, &pending.way, login):
        return DIAL
    if not shared.ports[pending.target.port] & PORT_TAKES_NAMES:
        return ASK_PYTHON
    if size >= 5 and memcmp(pending.name + size - 5, b".arpa", 5) == 0:  # engines reserve some
        return ASK_PYTHON
    describe(pending, &facts)
    facts.known = facts.known & ~FACT_ADDRESS | FACT_NAME
    facts.unknown = facts.unknown & ~FACT_NAME | FACT_ADDRESS
    facts.name, facts.name_size, facts.by_name = <const uint8_t*>pending.name, size, True
    return follow_rule(shared, pending, &facts, now, login)


cdef Decision decide_by_address(
    Shared* shared, Pending* pending, int64_t now, Login* login
) noexcept nogil:
    cdef FlowFacts facts
    cdef Outcome outcome
    if goes_to_named_address(shared, pending) or is_stand_in(shared, &pending.target):
        return ASK_PYTHON
    describe(pending, &facts)
    pending.nameless = False
    if pending.name_size:
        facts.known |= FACT_NAME
        facts.name, facts.name_size = <const uint8_t*>pending.name, pending.name_size
    elif not classify(shared, &facts, &outcome):
        return ASK_PYTHON
    elif outcome.needs & FACT_NAME:
        if shared.ports[pending.target.port] & PORT_SNIFFED and not pending.sniffed:
            return SNIFF if outcome.needs == FACT_NAME else ASK_PYTHON
        pending.nameless = True
    facts.unknown &= ~FACT_NAME
    return follow_rule(shared, pending, &facts, now, login)


cdef Decision decide(Shared* shared, Pending* pending, int64_t now, Login* login) noexcept nogil:
    """With DIAL, it has filled in the connection's `way` and, for a node, `login`."""
    cdef Key key
    if not is_plain(shared, pending):
        return ASK_PYTHON
    pending.generation = shared.generation
    if pending.by_name:
        return decide_by_name(shared, pending, now, login)
    if pending.ingress == REDIRECTED and not pending.sniffed:
        make_flow_key(&key, &pending.client, &pending.target)
        pending.was_expected = use_lease(&shared.leases, &key, now, &pending.way, login)
    return DIAL if pending.was_expected else decide_by_address(shared, pending, now, login)


cdef bint still_holds(Shared* shared, const Pending* pending) noexcept nogil:
    """Whether what `decide` went by is unchanged."""
    return (
        pending.generation == shared.generation
        and is_plain(shared, pending)
        and not goes_to_named_address(shared, pending)
    )
