from libc.stdint cimport uint8_t, uint32_t

from turnout.ext.flat cimport Span, Words

ctypedef struct TrieView:
    Span slots
    Span nodes
    Span chains

cdef void trie_lookup(
    const TrieView *trie, const uint8_t *name, size_t size, uint32_t base, Words *hits
) noexcept nogil

cdef const uint8_t *trie_foresee(
    const TrieView *trie, const uint8_t *name, size_t size
) noexcept nogil
cdef void trie_foresee_node(const TrieView *trie, const uint8_t *slot) noexcept nogil

cdef class SuffixTrie:
    cdef TrieView view
    cdef readonly list buffers
