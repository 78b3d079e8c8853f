# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""A radix tree over IPv4, IPv6 and MAC prefixes, four bits a level, in three flat buffers.

records: sorted `key size, key (padded to 16), prefix length, atom`, one for each entry.
runs:    `first record, end` for each distinct prefix.
nodes:   `bitmaps, first child, first run`. The low bitmap says which of the 16 children exist, the
         high one which of the 15 prefixes of 0 to 3 further bits. Both are stored side by side, so
         counting bits finds them. The first three nodes are the roots, one for each key size.

Every read is checked against the buffers, which may come from a damaged file.
"""

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy, memset

from turnout.ext.flat cimport Words, load32, span_of, store32, words_drain, words_init, words_push

cdef enum:
    NODE = 12
    RUN = 8
    RECORD = 22
    LENGTH_AT = 17
    ATOM_AT = 18


cdef inline uint32_t count_bits(uint32_t bits) noexcept nogil:
    bits -= (bits >> 1) & 0x5555
    bits = (bits & 0x3333) + ((bits >> 2) & 0x3333)
    bits = (bits + (bits >> 4)) & 0x0F0F
    return (bits + (bits >> 8)) & 0x1F


cdef inline size_t root_of(size_t size) noexcept nogil:
    return 0 if size == 4 else 1 if size == 6 else 2


cdef inline uint32_t nibble_at(const uint8_t *key, size_t size, size_t depth) noexcept nogil:
    if depth >= 2 * size:
        return 0
    return key[depth >> 1] & 15 if depth & 1 else key[depth >> 1] >> 4


cdef inline uint32_t prefix_place(uint32_t nibble, uint32_t length) noexcept nogil:
    return (1 << length) - 1 + (nibble >> (4 - length))


cdef inline void push_run(const RadixView *tree, size_t run, Words *found) noexcept nogil:
    cdef size_t record, end
    if (run + 1) * RUN > tree.runs.size:
        return
    end = load32(tree.runs.data + run * RUN + 4)
    if end * RECORD <= tree.records.size:
        for record in range(load32(tree.runs.data + run * RUN), end):
            words_push(found, record)


cdef void find_records(
    const RadixView *tree, const uint8_t *key, size_t size, Words *found
) noexcept nogil:
    cdef size_t node = root_of(size), depth
    cdef const uint8_t *fields
    cdef uint32_t children, prefixes, nibble, length, bit
    for depth in range(2 * size + 1):
        if (node + 1) * NODE > tree.nodes.size:
            return
        fields = tree.nodes.data + node * NODE
        children, prefixes = load32(fields) & 0xFFFF, load32(fields) >> 16
        nibble = nibble_at(key, size, depth)
        if prefixes:
            for length in range(4):
                bit = 1 << prefix_place(nibble, length)
                if prefixes & bit:
                    push_run(tree, load32(fields + 8) + count_bits(prefixes & (bit - 1)), found)
        bit = 1 << nibble
        if not children & bit:
            return
        node = load32(fields + 4) + count_bits(children & (bit - 1))


cdef bint holds_key(const RadixView *tree, const uint8_t *key, size_t size) noexcept nogil:
    """Reads only nodes: the runs and records would each cost a big tree a cache miss."""
    cdef size_t node = root_of(size), depth
    cdef const uint8_t *fields
    cdef uint32_t bitmaps, nibble, length, places
    for depth in range(2 * size + 1):
        if (node + 1) * NODE > tree.nodes.size:
            break
        fields = tree.nodes.data + node * NODE
        bitmaps, nibble, places = load32(fields), nibble_at(key, size, depth), 0
        for length in range(4):
            places |= 1 << prefix_place(nibble, length)
        if bitmaps >> 16 & places:
            return True
        if not bitmaps >> nibble & 1:
            break
        node = load32(fields + 4) + count_bits(bitmaps & ((1 << nibble) - 1))
    return False


cdef void radix_lookup(
    const RadixView *tree, const uint8_t *key, size_t size, uint32_t base, Words *hits
) noexcept nogil:
    """Adds `base` plus the atom of every prefix that holds the key.

    Only a set's tree has a `base`, and its one atom is 0.
    """
    cdef size_t index, first = hits.count, record
    if base:
        if holds_key(tree, key, size):
            words_push(hits, base)
        return
    find_records(tree, key, size, hits)
    for index in range(first, hits.count):
        record = hits.items[index]
        hits.items[index] = base + load32(tree.records.data + record * RECORD + ATOM_AT)


cdef class RadixTree:
    def __cinit__(self, nodes, runs, records):
        self.buffers = []
        self.view.nodes = span_of(nodes, self.buffers)
        self.view.runs = span_of(runs, self.buffers)
        self.view.records = span_of(records, self.buffers)

    def __len__(self):
        return self.view.records.size // RECORD

    def __getitem__(self, size_t index):
        """A prefix, as its key and length."""
        if index >= self.view.records.size // RECORD:
            raise IndexError(index)
        cdef const uint8_t *record = self.view.records.data + index * RECORD
        return record[1:1 + min(record[0], 16)], record[LENGTH_AT]

    def is_whole(self):
        """Whether every record is an IPv4 or IPv6 network."""
        cdef const uint8_t *record
        cdef size_t index
        for index in range(self.view.records.size // RECORD):
            record = self.view.records.data + index * RECORD
            if record[0] not in (4, 16) or record[LENGTH_AT] > 8 * record[0]:
                return False
        return True

    def entries(self, bytes key not None):
        """The prefixes that hold `key`, widest first."""
        cdef Words found
        words_init(&found)
        find_records(&self.view, key, len(key), &found)
        return [self[index] for index in words_drain(&found)]


cdef class RadixBuilder:
    cdef list entries
    cdef bytearray nodes, runs
    cdef const uint8_t *records

    def __cinit__(self):
        self.entries = []

    def add(self, bytes key not None, long length, uint32_t atom=0):
        """Adds a prefix of a 4, 6 or 16 byte key. Bits past its length are ignored."""
        cdef uint8_t record[RECORD]
        cdef long size = len(key)
        if size not in (4, 6, 16) or not 0 <= length <= 8 * size:
            raise ValueError(f"not a network: {size} bytes with prefix length {length}")
        memset(record, 0, RECORD)
        record[0] = size
        memcpy(record + 1, <const uint8_t *>key, (length + 7) // 8)
        if length % 8:
            record[1 + length // 8] &= 0xFF00 >> (length % 8)
        record[LENGTH_AT] = length
        store32(record + ATOM_AT, atom)
        self.entries.append(PyBytes_FromStringAndSize(<char *>record, RECORD))

    def merge(self, RadixTree other not None, uint32_t atom):
        for index in range(len(other)):
            key, length = other[index]
            self.add(key, length, atom)

    def build(self):
        cdef bytes records = b"".join(dict.fromkeys(sorted(self.entries)))
        cdef size_t first = 0, end = 0, count = len(records) // RECORD, size
        self.records = records
        self.nodes, self.runs = bytearray(3 * NODE), bytearray()
        for size in (4, 6, 16):
            while end < count and self.records[end * RECORD] == size:
                end += 1
            self.fill(root_of(size), 0, first, end)
            first = end
        return RadixTree(self.nodes, self.runs, records)

    cdef void fill(self, size_t node, size_t depth, size_t at, size_t end) except *:
        """Writes the node for the records from `at` to `end`, which agree above `depth`."""
        # Places 0 to 15 are children and 16 to 30 prefixes. Sorting keeps each one's records whole.
        cdef uint32_t firsts[31]
        cdef uint32_t ends[31]
        cdef uint32_t bitmaps = 0, place, length
        cdef size_t child = len(self.nodes) // NODE, run = len(self.runs) // RUN
        cdef const uint8_t *record
        cdef uint8_t *fields
        while at < end:
            record = self.records + at * RECORD
            place = nibble_at(record + 1, record[0], depth)
            length = record[LENGTH_AT] - 4 * depth
            if length < 4:
                place = 16 + prefix_place(place, length)
            if not bitmaps >> place & 1:
                bitmaps |= 1 << place
                firsts[place] = at
            at += 1
            ends[place] = at
        PyByteArray_Resize(self.nodes, (child + count_bits(bitmaps & 0xFFFF)) * NODE)
        PyByteArray_Resize(self.runs, (run + count_bits(bitmaps >> 16)) * RUN)
        fields = <uint8_t *>PyByteArray_AS_STRING(self.nodes) + node * NODE
        store32(fields, bitmaps)
        store32(fields + 4, child)
        store32(fields + 8, run)
        for place in range(31):
            if not bitmaps >> place & 1:
                continue
            if place < 16:
                self.fill(child, depth + 1, firsts[place], ends[place])
                child += 1
            else:
                fields = <uint8_t *>PyByteArray_AS_STRING(self.runs) + run * RUN
                store32(fields, firsts[place])
                store32(fields + 4, ends[place])
                run += 1
