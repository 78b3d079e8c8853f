# Finds the flows that the classifier alone settles as direct. It must agree with `Judge`.
#
# Whoever calls `may_serve`, `find_true_ends` or `decide` holds the shared lock.

cdef enum Decision:
    GO_DIRECT
    SNIFF
    ASK_PYTHON


cdef uint8_t* named_slot(Shared* shared, const uint8_t* address, size_t size) noexcept nogil:
    """Addresses may share a slot, which only sends more flows to Python."""
    cdef uint32_t digest = 2166136261U  # FNV-1a
    cdef size_t at
    for at in range(size):
        digest = (digest ^ address[at]) * 16777619U
    return &shared.named[digest % NAMED_SLOTS]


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
    """Whether nothing but the rules has a say."""
    return (
        shared.classifier != NULL
        and may_serve(shared, pending)
        and c.shared_get(&shared.room) > 0
        and pending.target.port != 0
        and not shared.ports[pending.target.port] & PORT_OWN
        and (is_loopback(&pending.peer) or not reaches_loopback(&pending.target))
        and not c.shared_get_byte(named_slot(shared, pending.target.address, pending.target.size))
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


cdef Decision decide(Shared* shared, Pending* pending) noexcept nogil:
    cdef FlowFacts facts
    cdef Outcome outcome
    if not is_plain(shared, pending):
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
    if not classify(shared, &facts, &outcome) or outcome.needs:
        return ASK_PYTHON
    if action_of(shared, outcome.rule) != action_of(shared, shared.direct_rule):
        return ASK_PYTHON
    return GO_DIRECT
