# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""One Aho-Corasick automaton for all keywords: a table step for each byte of the name.

A state is the offset of its row. Column 0 of a row heads its chain of `atom, next` outputs,
column 1 is for bytes that no keyword has, and each other byte has its own.
"""

from libc.stdint cimport uint8_t, uint32_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from turnout.ext.flat cimport Words, words_push

cdef enum:
    MAX_CELLS = 1 << 26  # 256 MB, or over a hundred thousand keywords


cdef class KeywordAutomaton:
    def __cinit__(self, list keywords not None):
        """Takes `(keyword, atom)` pairs."""
        cdef size_t most = 1, states = 1, row, cell
        cdef uint32_t atom, outputs = 0
        cdef bytes keyword
        cdef uint8_t byte
        memset(self.columns, 1, 256)
        self.width = 2
        for keyword, _atom in keywords:
            if not keyword or not keyword.isascii():
                raise ValueError("a keyword is ASCII, and not empty")
            most += len(keyword)
            for byte in keyword:
                if self.columns[byte] == 1:
                    self.columns[byte] = self.width
                    self.width += 1
        if most * self.width > MAX_CELLS:
            raise ValueError(f"the keywords take more than {MAX_CELLS >> 18} MB to index")
        self.rows = <uint32_t *>calloc(most * self.width, 4)
        self.outputs = <uint32_t *>calloc(len(keywords) + 1, 8)
        if self.rows == NULL or self.outputs == NULL:
            raise MemoryError
        for keyword, atom in keywords:
            row = 0
            for byte in keyword:
                cell = row + self.columns[byte]
                if self.rows[cell] == 0:
                    self.rows[cell] = states * self.width
                    states += 1
                row = self.rows[cell]
            self.rows[row] = self.output(&outputs, atom, self.rows[row])
        self.link(states)

    def __dealloc__(self):
        free(self.rows)
        free(self.outputs)

    cdef uint32_t output(self, uint32_t *count, uint32_t atom, uint32_t rest) noexcept:
        count[0] += 2
        self.outputs[count[0]] = atom
        self.outputs[count[0] + 1] = rest
        return count[0]

    cdef void link(self, size_t states) except *:
        """Breadth first, gives each state the steps and outputs of its longest proper suffix."""
        cdef uint32_t *queue = <uint32_t *>calloc(states, 8)  # pairs of a state and that suffix
        cdef size_t head = 0, tail = 2, column
        cdef uint32_t row, suffix, inherited
        cdef uint32_t *last
        if queue == NULL:
            raise MemoryError
        while head < tail:
            row, suffix = queue[head], queue[head + 1]
            head += 2
            last = self.rows + row
            while last[0]:
                last = self.outputs + last[0] + 1
            last[0] = self.rows[suffix]
            for column in range(2, self.width):
                inherited = self.rows[suffix + column] if row else 0
                if self.rows[row + column]:
                    queue[tail], queue[tail + 1] = self.rows[row + column], inherited
                    tail += 2
                else:
                    self.rows[row + column] = inherited
        free(queue)

    cdef void lookup(self, const uint8_t *name, size_t size, Words *hits) noexcept nogil:
        cdef uint32_t row = 0, output
        cdef size_t index
        if self.width == 2:
            return
        for index in range(size):
            row = self.rows[row + self.columns[name[index]]]
            output = self.rows[row]
            while output:
                words_push(hits, self.outputs[output])
                output = self.outputs[output + 1]
