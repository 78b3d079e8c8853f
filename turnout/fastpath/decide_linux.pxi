# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Finds the flows that the classifier alone settles as direct. It must agree with `Judge`."""

from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy, memset

from turnout.ext.classifier cimport (
    FACT_ADDRESS,
    FACT_MAC,
    FACT_NAME,
    FACT_OWNER,
    FACT_PORT,
    FACT_SOURCE,
    FACT_TRANSPORT,
    JUDGED,
    TRANSPORT_TCP,
    FlowFacts,
    NativeClassifier,
    Outcome,
)
from turnout.firewall.origin_linux cimport Ends, find_origin
from turnout.relay cimport system_linux as c
from turnout.relay.endpoints_linux cimport is_loopback, reaches_loopback, set_endpoint
from turnout.relay.front_linux cimport (
    ANYBODY,
    LOOPBACK,
    NAMED_SLOTS,
    PORT_OWN,
    PORT_SNIFFED,
    Front,
    Visit,
)


cdef uint8_t* named_slot(Front* front, const uint8_t* address, size_t size) noexcept nogil:
    """Addresses may share a slot, which only sends more flows to Python."""
    cdef uint32_t digest = 2166136261U  # FNV-1a
    cdef size_t at
    for at in range(size):
        digest = (digest ^ address[at]) * 16777619U
    return &front.named[digest % NAMED_SLOTS]


cdef bint may_serve(const Front* front, const Visit* visit) noexcept nogil:
    cdef int access = front.access[visit.entrance]
    return access == ANYBODY or access == LOOPBACK and is_loopback(&visit.peer)


cdef bint find_true_ends(const Front* front, Visit* visit, int* conntrack) noexcept nogil:
    """False unless our own firewall rules redirected the connection."""
    cdef Ends accepted, origin
    cdef uint32_t mark = 0
    if front.classifier == NULL:
        return False
    if conntrack[0] < 0:
        conntrack[0] = c.socket(c.AF_NETLINK, c.SOCK_RAW | c.SOCK_CLOEXEC, c.NETLINK_NETFILTER)
    accepted.address_size = visit.peer.size
    memcpy(accepted.source, visit.peer.address, 16)
    memcpy(accepted.destination, visit.local.address, 16)
    accepted.source_port, accepted.destination_port = visit.peer.port, visit.local.port
    if not find_origin(conntrack[0], &accepted, &origin, &mark):
        return False
    set_endpoint(&visit.client, origin.source, origin.address_size, origin.source_port)
    set_endpoint(&visit.target, origin.destination, origin.address_size, origin.destination_port)
    return mark & front.mark_mask == front.redirect_mark


cdef bint is_plain(Front* front, const Visit* visit) noexcept nogil:
    """Whether nothing but the rules has a say."""
    return (
        front.classifier != NULL
        and may_serve(front, visit)
        and c.shared_get(&front.room) > 0
        and visit.target.port != 0
        and not front.ports[visit.target.port] & PORT_OWN
        and (is_loopback(&visit.peer) or not reaches_loopback(&visit.target))
        and not c.shared_get_byte(named_slot(front, visit.target.address, visit.target.size))
    )


cdef void describe(const Visit* visit, FlowFacts* facts) noexcept nogil:
    memset(facts, 0, sizeof(FlowFacts))
    facts.known = FACT_ADDRESS | FACT_PORT | FACT_TRANSPORT | FACT_SOURCE
    facts.unknown = FACT_NAME | FACT_MAC | FACT_OWNER
    memcpy(facts.address, visit.target.address, 16)
    memcpy(facts.source, visit.client.address, 16)
    facts.address_size, facts.source_size = visit.target.size, visit.client.size
    facts.transport, facts.port = TRANSPORT_TCP, visit.target.port


cdef inline bint decide(Front* front, const FlowFacts* facts, Outcome* outcome) noexcept nogil:
    return (<NativeClassifier>front.classifier).decide(facts, outcome, NULL) == JUDGED


cdef inline uint32_t action_of(Front* front, uint32_t rule) noexcept nogil:
    return (<NativeClassifier>front.classifier).actions[rule]


cdef Ruling rule_on(Front* front, Visit* visit) noexcept nogil:
    cdef FlowFacts facts
    cdef Outcome outcome
    if not is_plain(front, visit):
        return ASK_PYTHON
    describe(visit, &facts)
    visit.nameless = False
    if visit.name_size:
        facts.known |= FACT_NAME
        facts.name, facts.name_size = <const uint8_t*>visit.name, visit.name_size
    elif not decide(front, &facts, &outcome):
        return ASK_PYTHON
    elif outcome.needs & FACT_NAME:
        if front.ports[visit.target.port] & PORT_SNIFFED and not visit.sniffed:
            return SNIFF if outcome.needs == FACT_NAME else ASK_PYTHON
        visit.nameless = True
    facts.unknown &= ~FACT_NAME
    if not decide(front, &facts, &outcome) or outcome.needs:
        return ASK_PYTHON
    if action_of(front, outcome.rule) != action_of(front, front.direct_rule):
        return ASK_PYTHON
    return GO_DIRECT
