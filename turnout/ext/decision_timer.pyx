# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Times the classifier as a native caller sees it."""

from libc.stdlib cimport calloc, free

from turnout.ext.classifier cimport JUDGED, FlowFacts, NativeClassifier, Outcome

from time import perf_counter_ns


def mean_nanoseconds(NativeClassifier classifier not None, list flows not None, size_t rounds):
    """The mean time of a decision. Regexes are matched beforehand, and so are not counted."""
    cdef size_t count = len(flows), judged = 0, at, _round
    cdef FlowFacts *facts = <FlowFacts *>calloc(count + 1, sizeof(FlowFacts))
    cdef Outcome outcome
    if facts == NULL:
        raise MemoryError
    try:
        holders = []
        for at in range(count):
            holders.append(classifier.settle(flows[at], facts + at, &outcome, NULL))
        start = perf_counter_ns()
        with nogil:
            for _round in range(rounds):
                for at in range(count):
                    judged += classifier.decide(facts + at, &outcome, NULL) == JUDGED
        return (perf_counter_ns() - start) / <object>judged
    finally:
        free(facts)
