"""What the indexes share: reading flat buffers, and a growing list of look-up results."""

from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport uint8_t, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

cdef enum:
    INLINE_WORDS = 64

ctypedef struct Span:
    const uint8_t *data
    size_t size

ctypedef struct Words:
    uint32_t *items
    size_t count
    size_t capacity
    bint failed  # memory ran out, so items are missing
    uint32_t room[INLINE_WORDS]


cdef inline Span span_of(object source, list holders) except *:
    """The bytes of `source`, which stay in place while `holders` lives."""
    cdef Span span
    view = memoryview(source).cast("B").toreadonly()
    holders.append(view)
    span.data = <const uint8_t *>PyMemoryView_GET_BUFFER(view).buf
    span.size = len(view)
    return span


cdef inline uint32_t load32(const uint8_t *at) noexcept nogil:
    cdef uint32_t word
    memcpy(&word, at, 4)
    return word


cdef inline void store32(uint8_t *at, uint32_t word) noexcept nogil:
    memcpy(at, &word, 4)


cdef inline void words_init(Words *words) noexcept nogil:
    words.items = words.room
    words.count = 0
    words.capacity = INLINE_WORDS
    words.failed = False


cdef inline void words_free(Words *words) noexcept nogil:
    if words.capacity > INLINE_WORDS:
        free(words.items)


cdef inline void words_push(Words *words, uint32_t word) noexcept nogil:
    cdef uint32_t *larger
    if words.count == words.capacity:
        larger = <uint32_t *>malloc(words.capacity * 8)
        if larger == NULL:
            words.failed = True
            return
        memcpy(larger, words.items, words.count * 4)
        words_free(words)
        words.items = larger
        words.capacity *= 2
    words.items[words.count] = word
    words.count += 1


cdef inline list words_drain(Words *words):
    cdef size_t index
    try:
        if words.failed:
            raise MemoryError
        found = []
        for index in range(words.count):
            found.append(words.items[index])
        return found
    finally:
        words_free(words)
