from libc.stdint cimport uint8_t

from turnout.relay.front_linux cimport Front, Visit


cdef enum Ruling:
    GO_DIRECT
    SNIFF
    ASK_PYTHON

cdef uint8_t* named_slot(Front* front, const uint8_t* address, size_t size) noexcept nogil
# The caller holds the front's lock.
cdef bint may_serve(const Front* front, const Visit* visit) noexcept nogil
cdef bint find_true_ends(const Front* front, Visit* visit, int* conntrack) noexcept nogil
cdef Ruling rule_on(Front* front, Visit* visit) noexcept nogil
