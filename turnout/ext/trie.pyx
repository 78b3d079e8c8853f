# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""A trie over a name's labels, last label first, in three flat buffers.

nodes:  `parent, value, label size, label` for each node, which is known by its offset (0: root).
slots:  every edge, in one open-addressed table: the child's offset and four bits of its hash.
chains: `tag, next value` pairs, for the nodes that have several tags.

A tag is an atom and the kinds of entry that it has here. A value is nothing (0), one tag
(`INLINE` set), or the number of a chain link, from 1. Every read is checked against the buffers,
which may come from a damaged file.
"""

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from turnout.ext.flat cimport (
    Words,
    load32,
    span_of,
    store32,
    words_drain,
    words_init,
    words_push,
)

cdef enum:
    KIND_FULL = 1
    KIND_SUB = 2
    KIND_SUFFIX = 4
    KIND_BITS = 3
    KIND_MASK = 7
    NODE_HEADER = 9
    FORESEEN_PROBES = 2
    MAX_LABEL = 63
    MAX_NAME = 253
    MAX_NODE_BYTES = 1 << 28  # what a slot can address: about ten million names
    MAX_ATOMS = 1 << 28

cdef extern from *:
    """
    #if defined(__GNUC__)
    #define turnout_prefetch(at) __builtin_prefetch(at)
    #else
    #define turnout_prefetch(at) ((void)(at))
    #endif
    """
    void prefetch "turnout_prefetch" (const void *at) noexcept nogil

cdef uint32_t INLINE = 0x80000000U

FULL, SUB, SUFFIX = KIND_FULL, KIND_SUB, KIND_SUFFIX


cdef inline uint64_t edge_hash(uint32_t parent, const uint8_t *label, size_t size) noexcept nogil:
    cdef uint64_t mixed = (parent + 1ULL) * 0x9E3779B97F4A7C15ULL
    cdef size_t index
    for index in range(size):
        mixed = (mixed ^ label[index]) * 0x100000001B3ULL
    mixed = (mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93ULL
    return mixed ^ (mixed >> 32)


cdef inline size_t first_slot(uint64_t mixed, size_t count) noexcept nogil:
    return ((mixed >> 32) * count) >> 32


cdef inline uint32_t find_child(
    const TrieView *trie, uint32_t parent, const uint8_t *label, size_t size
) noexcept nogil:
    cdef uint64_t mixed = edge_hash(parent, label, size)
    cdef size_t count = trie.slots.size // 4, at = first_slot(mixed, count), _probe
    cdef uint32_t slot
    cdef const uint8_t *node
    for _probe in range(count):
        slot = load32(trie.slots.data + 4 * at)
        if slot == 0:
            break
        if slot & 15 == mixed & 15 and (slot >> 4) + NODE_HEADER + size <= trie.nodes.size:
            node = trie.nodes.data + (slot >> 4)
            if load32(node) == parent and node[8] == size:
                if memcmp(node + NODE_HEADER, label, size) == 0:
                    return slot >> 4
        at = at + 1 if at + 1 < count else 0
    return 0


cdef inline void push_tags(
    const TrieView *trie, uint32_t value, uint32_t kinds, uint32_t base, Words *hits
) noexcept nogil:
    cdef size_t limit = trie.chains.size // 8
    cdef uint32_t tag
    while value:
        if value & INLINE:
            tag, value = value ^ INLINE, 0
        elif value <= limit:
            limit = value - 1  # links only point back, so a damaged chain cannot loop
            tag = load32(trie.chains.data + 8 * limit)
            value = load32(trie.chains.data + 8 * limit + 4)
        else:
            return
        if tag & kinds:
            words_push(hits, base + (tag >> KIND_BITS))


cdef inline size_t label_start(const uint8_t *name, size_t end) noexcept nogil:
    while end and name[end - 1] != b".":
        end -= 1
    return end


cdef void trie_lookup(
    const TrieView *trie, const uint8_t *name, size_t size, uint32_t base, Words *hits
) noexcept nogil:
    """Adds `base` plus the atom of every entry that covers the name.

    Only a set's trie has a `base`. It has one atom, so its first entry ends the search.
    """
    cdef uint32_t node = 0, kinds
    cdef size_t start, before = hits.count
    while True:
        start = label_start(name, size)
        node = find_child(trie, node, name + start, size - start)
        if node == 0:
            return
        kinds = KIND_SUFFIX | (KIND_SUB if start else KIND_FULL)
        push_tags(trie, load32(trie.nodes.data + node + 4), kinds, base, hits)
        if start == 0 or (base and hits.count > before):
            return
        size = start - 1


cdef const uint8_t *trie_foresee(
    const TrieView *trie, const uint8_t *name, size_t size
) noexcept nogil:
    """Starts fetching the slot of the name's second label, where a big trie misses the cache."""
    cdef size_t end = label_start(name, size), start
    cdef uint32_t node = find_child(trie, 0, name + end, size - end) if end else 0
    cdef const uint8_t *slot
    if node == 0:
        return NULL
    start = label_start(name, end - 1)
    slot = trie.slots.data + 4 * first_slot(
        edge_hash(node, name + start, end - 1 - start), trie.slots.size // 4
    )
    prefetch(slot)
    return slot


cdef void trie_foresee_node(const TrieView *trie, const uint8_t *slot) noexcept nogil:
    """Once that slot has had time to arrive, starts fetching the nodes that it may lead to."""
    cdef const uint8_t *end = trie.slots.data + trie.slots.size
    cdef size_t node
    cdef int _probe
    if slot == NULL:
        return
    for _probe in range(FORESEEN_PROBES):
        node = load32(slot) >> 4 if slot + 4 <= end else 0
        if node == 0 or node >= trie.nodes.size:
            return
        prefetch(trie.nodes.data + node)
        slot += 4


cdef bint is_normalised(const uint8_t *name, size_t size) noexcept nogil:
    cdef size_t index, label = 0
    cdef uint8_t byte
    for index in range(size):
        byte = name[index]
        if byte == b"." and label:
            label = 0
        elif b"a" <= byte <= b"z" or b"0" <= byte <= b"9" or byte == b"-" or byte == b"_":
            label += 1
            if label > MAX_LABEL:
                return False
        else:
            return False
    return label > 0 and size <= MAX_NAME


cdef class SuffixTrie:
    def __cinit__(self, slots, nodes, chains):
        self.buffers = []
        self.view.slots = span_of(slots, self.buffers)
        self.view.nodes = span_of(nodes, self.buffers)
        self.view.chains = span_of(chains, self.buffers)

    def is_whole(self):
        """Whether the nodes fill their buffer, each after its parent."""
        cdef const uint8_t *nodes = self.view.nodes.data
        cdef size_t size = self.view.nodes.size, at = 1
        while at + NODE_HEADER <= size and load32(nodes + at) < at:
            at += NODE_HEADER + nodes[at + 8]
        return at == size

    def entries(self, str name not None):
        """The kind and name of each entry that covers `name`."""
        cdef bytes encoded = name.encode()
        cdef const uint8_t *text = encoded
        cdef size_t start, end = len(encoded)
        cdef uint32_t node = 0, kind
        cdef Words hits
        found = []
        while True:
            start = label_start(text, end)
            node = find_child(&self.view, node, text + start, end - start)
            if node == 0:
                return found
            for kind in (KIND_SUFFIX, KIND_SUB if start else KIND_FULL):
                words_init(&hits)
                push_tags(&self.view, load32(self.view.nodes.data + node + 4), kind, 0, &hits)
                if words_drain(&hits):
                    found.append((kind, encoded[start:].decode()))
            if start == 0:
                return found
            end = start - 1


cdef class TrieBuilder:
    cdef bytearray slots, nodes, chains
    cdef TrieView view
    cdef size_t node_count

    def __cinit__(self):
        self.start()

    def add(self, str name not None, uint32_t kind, uint32_t atom=0):
        """Returns False, and adds nothing, if the name is not normalised."""
        cdef Py_ssize_t size
        cdef const uint8_t *text = <const uint8_t *>PyUnicode_AsUTF8AndSize(name, &size)
        cdef size_t start = size + 1, end
        cdef uint32_t node = 0
        if not is_normalised(text, size):
            return False
        while start:
            end = start - 1
            start = label_start(text, end)
            node = self.child(node, text + start, end - start)
        self.tag(node, kind, atom)
        return True

    def merge(self, SuffixTrie other not None, uint32_t atom):
        """Adds, under `atom`, the entries of a trie that has one atom."""
        cdef const uint8_t *nodes = other.view.nodes.data
        cdef size_t size = other.view.nodes.size, at = 1, label
        # Nodes are over eight bytes long, so an eighth of the offset tells them apart.
        cdef bytearray table = bytearray(4 * (size // 8 + 2))
        cdef uint8_t *copies = <uint8_t *>PyByteArray_AS_STRING(table)
        cdef uint32_t parent, node, kinds
        while at < size:  # checked as it is read: a mapped file can change after `is_whole`
            if at + NODE_HEADER > size:
                raise ValueError("the name index is damaged")
            parent, label = load32(nodes + at), nodes[at + 8]
            if parent >= at or at + NODE_HEADER + label > size:
                raise ValueError("the name index is damaged")
            parent = load32(copies + 4 * (parent // 8)) if parent else 0
            node = self.child(parent, nodes + at + NODE_HEADER, label)
            store32(copies + 4 * (at // 8), node)
            kinds = load32(nodes + at + 4) & KIND_MASK
            if kinds:
                self.tag(node, kinds, atom)
            at += NODE_HEADER + label

    def build(self):
        """Hands over the trie, and starts an empty one."""
        trie = SuffixTrie(self.slots, self.nodes, self.chains)
        self.start()
        return trie

    cdef void start(self) except *:
        self.slots, self.nodes, self.chains = bytearray(16), bytearray(1), bytearray()
        self.node_count = 0
        self.refresh()

    cdef void refresh(self) noexcept:
        self.view.slots.data = <uint8_t *>PyByteArray_AS_STRING(self.slots)
        self.view.slots.size = len(self.slots)
        self.view.nodes.data = <uint8_t *>PyByteArray_AS_STRING(self.nodes)
        self.view.nodes.size = len(self.nodes)

    cdef uint32_t child(self, uint32_t parent, const uint8_t *label, size_t size) except 0:
        cdef uint32_t node = find_child(&self.view, parent, label, size)
        cdef uint8_t *record
        if node:
            return node
        node = self.view.nodes.size
        if node + NODE_HEADER + size > MAX_NODE_BYTES:
            raise ValueError(f"the names take more than {MAX_NODE_BYTES >> 20} MB to index")
        if self.node_count * 6 >= self.view.slots.size:  # two slots in three are taken
            self.grow()
        PyByteArray_Resize(self.nodes, node + NODE_HEADER + size)
        self.refresh()
        record = <uint8_t *>self.view.nodes.data + node
        store32(record, parent)
        store32(record + 4, 0)
        record[8] = size
        memcpy(record + NODE_HEADER, label, size)
        self.link(node)
        self.node_count += 1
        return node

    cdef void link(self, uint32_t node) noexcept:
        cdef const uint8_t *record = self.view.nodes.data + node
        cdef uint64_t mixed = edge_hash(load32(record), record + NODE_HEADER, record[8])
        cdef size_t count = self.view.slots.size // 4, at = first_slot(mixed, count)
        while load32(self.view.slots.data + 4 * at):
            at = at + 1 if at + 1 < count else 0
        store32(<uint8_t *>self.view.slots.data + 4 * at, node << 4 | mixed & 15)

    cdef void grow(self) except *:
        cdef size_t node = 1
        self.slots = bytearray(2 * self.view.slots.size)
        self.refresh()
        while node < self.view.nodes.size:
            self.link(node)
            node += NODE_HEADER + self.view.nodes.data[node + 8]

    cdef void tag(self, uint32_t node, uint32_t kinds, uint32_t atom) except *:
        cdef uint8_t *field = <uint8_t *>self.view.nodes.data + node + 4
        cdef uint32_t value = load32(field), tag = atom << KIND_BITS | kinds & KIND_MASK
        cdef size_t end = len(self.chains)
        cdef uint8_t *link
        if atom >= MAX_ATOMS:
            raise ValueError("too many distinct conditions")
        if value == 0 or (value & INLINE and (value ^ INLINE) >> KIND_BITS == atom):
            store32(field, value | INLINE | tag)
            return
        PyByteArray_Resize(self.chains, end + 8)
        link = <uint8_t *>PyByteArray_AS_STRING(self.chains) + end
        store32(link, tag)
        store32(link + 4, value)
        store32(field, end // 8 + 1)
