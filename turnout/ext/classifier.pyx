# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Runs the plans that `turnout.core.classifier` compiles.

The indexes turn a flow's facts into the atoms (single tests) that hold. Each atom triggers the few
groups of rules that it could make true, and only those are evaluated, in three-valued logic.
"""

from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport uint8_t, uint32_t
from libc.stdlib cimport calloc, free
from libc.string cimport memchr, memcpy

from turnout.ext.flat cimport Words, span_of, words_drain, words_free, words_init, words_push
from turnout.ext.radix cimport RadixTree, radix_lookup
from turnout.ext.trie cimport SuffixTrie, trie_foresee, trie_foresee_node, trie_lookup

from array import array
from socket import AF_INET, AF_INET6, inet_pton

cdef enum:  # an instruction is `operation, size in words, operands`
    OP_ATOM, OP_REGEX, OP_PORT, OP_TRANSPORT, OP_DOUBT, OP_NOT, OP_ALL, OP_ANY
    OP_SOURCE_PORT, OP_PROTOCOL

cdef enum:  # a truth is one of these two, or else the facts that it waits for
    NO = 0
    YES = 1 << 30
    WAITS_FOR_REGEXES = 1 << 29

cdef enum:  # triggers that follow the atoms
    BUCKETS = 1024
    ON_ALWAYS = BUCKETS
    ON_PENDING_REGEXES = BUCKETS + 1

cdef enum:
    PRIVATE_NAME_ATOM = 0
    BY_NAME_BIT = 128
    MAX_FORESEEN = 4

ATOM, REGEX, PORT, TRANSPORT = OP_ATOM, OP_REGEX, OP_PORT, OP_TRANSPORT
DOUBT, NOT, ALL, ANY = OP_DOUBT, OP_NOT, OP_ALL, OP_ANY
PORT_BUCKETS, ALWAYS, PENDING_REGEXES = BUCKETS, ON_ALWAYS, ON_PENDING_REGEXES
PRIVATE_NAME, BY_NAME = PRIVATE_NAME_ATOM, BY_NAME_BIT
TRANSPORTS = {"tcp": TRANSPORT_TCP, "udp": TRANSPORT_UDP}
SOURCE_PORT, PROTOCOL = OP_SOURCE_PORT, OP_PROTOCOL
PROTOCOLS = {"bittorrent": 1, "dns": 2, "http": 4, "quic": 8, "ssh": 16, "stun": 32, "tls": 64}

ctypedef struct Search:
    const PlanView *plan
    const FlowFacts *facts
    bint regexes_pending
    uint32_t best  # the first rule found to hold
    Words hits
    Words open     # pairs of a group of unknown truth and what it waits for


cdef uint32_t evaluate(const Search *search, const uint32_t *code) noexcept nogil:
    cdef const FlowFacts *facts = search.facts
    cdef const uint32_t *operand = code + 2
    cdef const uint32_t *end = code + code[1]
    cdef uint32_t operation = code[0], truth, decisive, waits = 0
    cdef size_t index
    if operation == OP_ATOM or operation == OP_REGEX:
        for index in range(search.hits.count):
            if search.hits.items[index] == operand[0]:
                return YES
        return WAITS_FOR_REGEXES if operation == OP_REGEX and search.regexes_pending else NO
    if operation == OP_PORT:
        while operand < end and facts.known & FACT_PORT:
            if operand[0] <= facts.port <= operand[1]:
                return YES
            operand += 2
        return NO
    if operation == OP_TRANSPORT:
        return YES if facts.known & FACT_TRANSPORT and facts.transport == operand[0] else NO
    if operation == OP_DOUBT:
        return operand[0]
    if operation == OP_NOT:
        truth = evaluate(search, operand)
        return YES if truth == NO else NO if truth == YES else truth
    if operation == OP_SOURCE_PORT:
        while operand < end and facts.known & FACT_SOURCE_PORT:
            if operand[0] <= facts.source_port <= operand[1]:
                return YES
            operand += 2
        return NO
    if operation == OP_PROTOCOL:
        return YES if facts.known & FACT_PROTOCOL and facts.protocol & operand[0] else NO
    decisive = NO if operation == OP_ALL else YES
    while operand < end:
        truth = evaluate(search, operand)
        if truth == decisive:
            return decisive
        waits |= truth & ~YES
        operand += operand[1]
    return waits if waits else decisive ^ YES


cdef inline void try_groups(Search *search, size_t trigger) noexcept nogil:
    """A group is `first rule, code, start and end in the plan's rules`, in order of first rule."""
    cdef const PlanView *plan = search.plan
    cdef const uint32_t *group
    cdef uint32_t at, truth
    for at in range(plan.heads[2 * trigger + 1], plan.heads[2 * trigger + 3]):
        group = plan.groups + 4 * plan.triggered[at]
        if group[0] >= search.best:
            return
        truth = evaluate(search, plan.code + group[1])
        if truth == YES:
            search.best = group[0]
        elif truth != NO:
            words_push(&search.open, plan.triggered[at])
            words_push(&search.open, truth)
            if truth & WAITS_FOR_REGEXES:
                return  # either an earlier rule holds, or the search is run again


cdef inline uint32_t last_rule_before(
    const PlanView *plan, const uint32_t *group, uint32_t limit
) noexcept nogil:
    cdef uint32_t low = group[2], high = group[3], middle
    while high - low > 1:
        middle = (low + high) // 2
        if plan.rules[middle] < limit:
            low = middle
        else:
            high = middle
    return plan.rules[low]


cdef Status conclude(
    const Search *search, const uint32_t *actions, Outcome *outcome, Words *doubts
) noexcept nogil:
    # Only rules up to the last open one with another action can change where the flow goes.
    cdef uint32_t horizon = 0
    cdef const uint32_t *group
    cdef size_t at
    for at in range(0, search.open.count, 2):
        group = search.plan.groups + 4 * search.open.items[at]
        if group[0] < search.best:
            if search.open.items[at + 1] & WAITS_FOR_REGEXES:
                return NEEDS_REGEXES
            if actions[group[0]] != actions[search.best]:
                horizon = max(horizon, last_rule_before(search.plan, group, search.best) + 1)
    outcome.rule, outcome.needs = search.best, 0
    for at in range(0, search.open.count, 2):
        group = search.plan.groups + 4 * search.open.items[at]
        if group[0] < horizon:
            outcome.needs |= search.open.items[at + 1]
        if doubts != NULL and group[0] < search.best:
            words_push(doubts, group[0])
    return JUDGED


cdef inline bint note(FlowFacts *flow, uint32_t fact, object value, bint is_known) noexcept:
    if is_known:
        flow.known |= fact
    elif value is not None:
        flow.unknown |= fact
    return is_known


cdef uint8_t read_address(str text, uint8_t *into) except 0:
    cdef bytes packed
    try:
        packed = inet_pton(AF_INET6 if ":" in text else AF_INET, text)
    except OSError:
        raise ValueError(f"not an address: {text!r}") from None
    memcpy(into, <const uint8_t *>packed, len(packed))
    return len(packed)


cdef void read_facts(object facts, uint32_t uses, FlowFacts *flow, list holders) except *:
    cdef Py_ssize_t size
    cdef bytes mac
    flow.known = flow.unknown = flow.supplied_count = 0
    flow.regexes_tried = False
    flow.by_name = facts.by_name
    value = facts.name
    if note(flow, FACT_NAME, value, isinstance(value, str)):
        holders.append(value)
        flow.name = <const uint8_t *>PyUnicode_AsUTF8AndSize(value, &size)
        flow.name_size = size
    value = facts.address
    if note(flow, FACT_ADDRESS, value, isinstance(value, str)):
        flow.address_size = read_address(value, flow.address)
    value = facts.port
    if note(flow, FACT_PORT, value, isinstance(value, int)):
        flow.port = value
    value = facts.transport
    if note(flow, FACT_TRANSPORT, value, isinstance(value, str)):
        flow.transport = TRANSPORTS[value]
    value = facts.source if uses & FACT_SOURCE else None
    if note(flow, FACT_SOURCE, value, isinstance(value, str)):
        flow.source_size = read_address(value, flow.source)
    value = facts.source_port if uses & FACT_SOURCE_PORT else None
    if note(flow, FACT_SOURCE_PORT, value, isinstance(value, int)):
        flow.source_port = value
    value = facts.protocol if uses & FACT_PROTOCOL else None
    if note(flow, FACT_PROTOCOL, value, isinstance(value, str)):
        flow.protocol = PROTOCOLS[value]
    value = facts.mac if uses & FACT_MAC else None
    if note(flow, FACT_MAC, value, isinstance(value, str)):
        mac = bytes.fromhex(value.replace(":", ""))
        if len(mac) != 6:
            raise ValueError(f"not a MAC address: {value!r}")
        memcpy(flow.mac, <const uint8_t *>mac, 6)


cdef void supply(FlowFacts *flow, list atoms, list holders) except *:
    if atoms:
        flow.supplied = <const uint32_t *>span_of(array("I", atoms), holders).data
        flow.supplied_count = len(atoms)


cdef class NativeClassifier:
    def __cinit__(self, compiled):
        self.compiled = compiled
        tries, trees, sources = compiled.tries, compiled.trees, compiled.sources
        self.holders = [tuple(tries), tuple(trees), sources]
        self.indexes = <Index *>calloc(len(tries) + len(trees), sizeof(Index))
        if self.indexes == NULL:
            raise MemoryError
        self.trie_count, self.tree_count = len(tries), len(trees)
        for at, (trie, base) in enumerate(tries):
            self.indexes[at].trie = (<SuffixTrie?>trie).view
            self.indexes[at].base = base
        for at, (tree, base) in enumerate(trees, len(tries)):
            self.indexes[at].tree = (<RadixTree?>tree).view
            self.indexes[at].base = base
        self.sources = (<RadixTree?>sources).view
        self.keywords = compiled.keywords
        self.actions = self.hold(compiled.actions)
        self.atom_count, self.uses = compiled.atom_count, compiled.uses & ~FACT_LIST

    def __dealloc__(self):
        cdef size_t situation
        free(self.indexes)
        for situation in range(SITUATIONS):
            if self.plans[situation] != NULL:
                free(self.plans[situation])

    def prepare(self, uint32_t situation):
        """Compiles the plan for flows that lack these facts (with `BY_NAME` or not)."""
        situation &= self.uses | BY_NAME_BIT
        if self.plans[situation] != NULL:
            return
        plan = self.compiled.plan(situation)
        cdef PlanView view = PlanView(
            self.hold(plan.code),
            self.hold(plan.groups),
            self.hold(plan.rules),
            self.hold(plan.heads),
            self.hold(plan.triggered),
        )
        cdef PlanView *room
        if self.plans[situation] == NULL:  # another thread may have been quicker
            room = <PlanView *>calloc(1, sizeof(PlanView))
            if room == NULL:
                raise MemoryError
            room[0] = view
            self.plans[situation] = room

    def judge(self, facts):
        """The first rule that holds; with open rules before it, `(rule, needs, *open rules)`."""
        cdef FlowFacts flow
        cdef Outcome outcome
        cdef Words doubts
        words_init(&doubts)
        self.settle(facts, &flow, &outcome, &doubts)
        if doubts.count == 0:
            return outcome.rule
        return (outcome.rule, outcome.needs, *words_drain(&doubts))

    cdef const uint32_t *hold(self, object words) except? NULL:
        return <const uint32_t *>span_of(words, self.holders).data

    cdef list settle(self, object facts, FlowFacts *flow, Outcome *outcome, Words *doubts):
        """Decides, supplying what that takes. Returns the objects that `flow` points into."""
        cdef list holders = [], atoms = []
        cdef Status status
        read_facts(facts, self.uses, flow, holders)
        owner = facts.owner if self.uses & FACT_OWNER else None
        if note(flow, FACT_OWNER, owner, isinstance(owner, (frozenset, set))):
            atoms = self.compiled.owner_atoms(owner)
            supply(flow, atoms, holders)
        while True:
            status = self.decide(flow, outcome, doubts)
            if status == JUDGED:
                return holders
            if status == NEEDS_PLAN:
                self.prepare(flow.unknown | (BY_NAME_BIT if flow.by_name else 0))
            elif status == NEEDS_REGEXES:
                supply(flow, atoms + self.compiled.regex_atoms(holders[0]), holders)
                flow.regexes_tried = True
            else:
                raise MemoryError

    cdef void gather(self, const FlowFacts *facts, Words *hits) noexcept nogil:
        """The last trie holds the rules' own names. Those before it are big, so the other
        look-ups run while their memory is on its way."""
        cdef size_t at, big = 0
        cdef const Index *index
        cdef const uint8_t *slots[MAX_FORESEEN]
        if facts.known & FACT_NAME:
            big = min(self.trie_count - 1, <size_t>MAX_FORESEEN)
            for at in range(big):
                slots[at] = trie_foresee(&self.indexes[at].trie, facts.name, facts.name_size)
            for at in range(big, self.trie_count):
                index = self.indexes + at
                trie_lookup(&index.trie, facts.name, facts.name_size, index.base, hits)
            self.keywords.lookup(facts.name, facts.name_size, hits)
            if memchr(facts.name, b".", facts.name_size) == NULL:
                words_push(hits, PRIVATE_NAME_ATOM)
            for at in range(big):
                trie_foresee_node(&self.indexes[at].trie, slots[at])
        if facts.known & FACT_ADDRESS:
            for at in range(self.tree_count):
                index = self.indexes + self.trie_count + at
                radix_lookup(&index.tree, facts.address, facts.address_size, index.base, hits)
        for at in range(big):
            index = self.indexes + at
            trie_lookup(&index.trie, facts.name, facts.name_size, index.base, hits)
        if facts.known & self.uses & FACT_SOURCE:
            radix_lookup(&self.sources, facts.source, facts.source_size, 0, hits)
        if facts.known & self.uses & FACT_MAC:
            radix_lookup(&self.sources, facts.mac, 6, 0, hits)
        for at in range(facts.supplied_count):
            words_push(hits, facts.supplied[at])

    cdef Status decide(
        self, const FlowFacts *facts, Outcome *outcome, Words *doubts
    ) noexcept nogil:
        """Adds to `doubts`, unless it is NULL, the earlier rules whose truth is unknown."""
        cdef Search search
        cdef Status status = NO_MEMORY
        cdef size_t at
        search.plan = self.plans[facts.unknown & self.uses | (BY_NAME_BIT if facts.by_name else 0)]
        if search.plan == NULL:
            return NEEDS_PLAN
        search.facts = facts
        search.regexes_pending = facts.known & FACT_NAME and not facts.regexes_tried
        search.best = search.plan.heads[2 * (self.atom_count + ON_ALWAYS)]
        words_init(&search.hits)
        words_init(&search.open)
        self.gather(facts, &search.hits)
        for at in range(search.hits.count):
            if search.hits.items[at] < self.atom_count:  # a damaged set may name any atom
                search.best = min(search.best, search.plan.heads[2 * search.hits.items[at]])
        for at in range(search.hits.count):
            if search.hits.items[at] < self.atom_count:
                try_groups(&search, search.hits.items[at])
        if facts.known & FACT_PORT:
            try_groups(&search, self.atom_count + facts.port % BUCKETS)
        try_groups(&search, self.atom_count + ON_ALWAYS)
        if search.regexes_pending:
            try_groups(&search, self.atom_count + ON_PENDING_REGEXES)
        if not (search.hits.failed or search.open.failed):
            status = conclude(&search, self.actions, outcome, doubts)
        words_free(&search.hits)
        words_free(&search.open)
        return status
