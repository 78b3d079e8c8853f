from libc.stdint cimport uint8_t, uint32_t

from turnout.ext.flat cimport Span, Words

ctypedef struct RadixView:
    Span nodes
    Span runs
    Span records

cdef void radix_lookup(
    const RadixView *tree, const uint8_t *key, size_t size, uint32_t base, Words *hits
) noexcept nogil

cdef class RadixTree:
    cdef RadixView view
    cdef readonly list buffers
