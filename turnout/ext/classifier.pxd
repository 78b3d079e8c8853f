"""The classifier for native callers: fill in a `FlowFacts` and call `decide`, without the GIL."""

from libc.stdint cimport uint8_t, uint16_t, uint32_t

from turnout.ext.flat cimport Words
from turnout.ext.keywords cimport KeywordAutomaton
from turnout.ext.radix cimport RadixView
from turnout.ext.trie cimport TrieView

cdef enum:  # the values of `turnout.core.facts.Fact`
    FACT_PORT = 1
    FACT_TRANSPORT = 2
    FACT_SOURCE = 4
    FACT_MAC = 8
    FACT_OWNER = 16
    FACT_NAME = 32
    FACT_ADDRESS = 64
    FACT_LIST = 128
    FACT_SOURCE_PORT = 256
    FACT_PROTOCOL = 512
    SITUATIONS = 1024

cdef enum:
    TRANSPORT_TCP = 6
    TRANSPORT_UDP = 17

ctypedef enum Status:
    JUDGED         # the outcome is filled in; a missing owner shows in its `needs`
    NEEDS_REGEXES  # their results could change the verdict: ask `judge`, with the GIL
    NEEDS_PLAN     # the first flow to lack just these facts: ask `judge`, with the GIL, once
    NO_MEMORY

ctypedef struct FlowFacts:
    uint32_t known    # a fact that is in neither mask is absent
    uint32_t unknown
    bint by_name
    const uint8_t *name
    size_t name_size
    uint8_t address[16]
    uint8_t source[16]
    uint8_t mac[6]
    uint8_t address_size  # 4 or 16
    uint8_t source_size
    uint8_t transport
    uint16_t port
    uint16_t source_port
    uint8_t protocol  # one bit
    const uint32_t *supplied  # the atoms of the owner tests and regexes that hold
    size_t supplied_count
    bint regexes_tried

ctypedef struct Outcome:
    uint32_t rule   # the first that holds, from 0; `private` and the default follow the user's
    uint32_t needs  # the facts that could change the action; 0 when it is settled

ctypedef struct PlanView:
    const uint32_t *code
    const uint32_t *groups
    const uint32_t *rules
    const uint32_t *heads  # per trigger: the first rule sure to hold, and its start in `triggered`
    const uint32_t *triggered

ctypedef struct Index:
    TrieView trie
    RadixView tree
    uint32_t base

cdef class NativeClassifier:
    cdef Index *indexes
    cdef size_t trie_count, tree_count
    cdef RadixView sources
    cdef KeywordAutomaton keywords
    cdef PlanView *plans[SITUATIONS]
    cdef const uint32_t *actions
    cdef uint32_t atom_count, uses
    cdef list holders
    cdef object compiled

    cdef Status decide(self, const FlowFacts *facts, Outcome *outcome, Words *doubts) noexcept nogil
    cdef void gather(self, const FlowFacts *facts, Words *hits) noexcept nogil
    cdef list settle(self, object facts, FlowFacts *flow, Outcome *outcome, Words *doubts)
    cdef const uint32_t *hold(self, object words) except? NULL
