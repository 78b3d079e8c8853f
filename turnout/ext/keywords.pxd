from libc.stdint cimport uint8_t, uint32_t

from turnout.ext.flat cimport Words

cdef class KeywordAutomaton:
    cdef uint8_t columns[256]
    cdef size_t width
    cdef uint32_t *rows
    cdef uint32_t *outputs

    cdef void lookup(self, const uint8_t *name, size_t size, Words *hits) noexcept nogil
    cdef uint32_t output(self, uint32_t *count, uint32_t atom, uint32_t rest) noexcept
    cdef void link(self, size_t states) except *
