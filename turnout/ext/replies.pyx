# cython: language_level=3
"""A bounded table of DNS replies, each kept for repeats of one query from one sender.

The key holds all of a query that shapes its reply (the question, the flags, EDNS and the size
limit), so a repeat needs only its own id, its own case and the TTLs counted down.
One thread uses a table at a time.
"""

from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy, memset

cdef enum:
    MAX_REPLIES = 32768
    MAX_BYTES = 4 << 20
    WAYS = 8  # the slots that one key may take, which bounds a search whatever the names
    HEADER = 12
    MAX_NAME = 255
    MAX_LABEL = 63
    TYPE_AND_CLASS = 4
    OPT_SIZE = 11
    OPT_TYPE = 41
    OPTION_HEADER = 4
    SHAPE_SIZE = 6  # the flags, whether there is EDNS, its size limit and its DO bit
    MAX_KEY = SENDER_SIZE + SHAPE_SIZE + MAX_NAME + TYPE_AND_CLASS


cdef struct Key:
    Py_ssize_t size
    Py_ssize_t question_end
    uint32_t hash
    uint8_t data[MAX_KEY]


cdef int write_sender(bytes address, uint8_t* sender) except -1:
    if len(address) == 4:
        address = bytes(10) + b"\xff\xff" + address
    if len(address) != SENDER_SIZE:
        raise ValueError("not a packed address")
    memcpy(sender, <const char*>address, SENDER_SIZE)
    return 0


cdef uint32_t hash_of(const uint8_t* data, Py_ssize_t size) noexcept nogil:
    """FNV-1a, with the high bits folded into the low ones that pick a slot."""
    cdef uint32_t mixed = 2166136261U
    cdef Py_ssize_t at
    for at in range(size):
        mixed = (mixed ^ data[at]) * 16777619U
    return mixed ^ mixed >> 15


cdef inline Py_ssize_t number_at(const uint8_t* field) noexcept nogil:
    return field[0] << 8 | field[1]


cdef inline bint are_whole_options(const uint8_t* options, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t at = 0
    while at + OPTION_HEADER <= size:
        at += OPTION_HEADER + number_at(options + at + 2)
    return at == size


cdef bint read_key(
    const uint8_t* sender, const uint8_t* query, Py_ssize_t size, Key* key
) noexcept nogil:
    """False for anything but one question and at most an OPT record of version 0."""
    cdef uint8_t* shape = key.data + SENDER_SIZE
    cdef uint8_t* question = shape + SHAPE_SIZE
    cdef const uint8_t* opt
    cdef Py_ssize_t at = HEADER, end
    cdef uint8_t letter
    if size <= HEADER or memcmp(query + 4, b"\0\1\0\0\0\0\0", 7) or query[11] > 1:
        return False
    while query[at]:
        if query[at] > MAX_LABEL:
            return False
        at += 1 + query[at]
        if at >= size or at - HEADER >= MAX_NAME:
            return False
    end = at + 1
    key.question_end = end + TYPE_AND_CLASS
    if key.question_end > size:
        return False
    memcpy(key.data, sender, SENDER_SIZE)
    memset(shape, 0, SHAPE_SIZE)
    memcpy(shape, query + 2, 2)
    if query[11]:
        opt = query + key.question_end
        if key.question_end + OPT_SIZE > size or opt[0] or number_at(opt + 1) != OPT_TYPE:
            return False
        if opt[6] or key.question_end + OPT_SIZE + number_at(opt + 9) > size:
            return False
        if not are_whole_options(opt + OPT_SIZE, number_at(opt + 9)):
            return False
        shape[2], shape[3], shape[4], shape[5] = 1, opt[3], opt[4], opt[7] & 0x80
    for at in range(HEADER, end):
        letter = query[at]
        question[at - HEADER] = letter | 0x20 if c"A" <= letter <= c"Z" else letter
    memcpy(question + end - HEADER, query + end, TYPE_AND_CLASS)
    key.size = SENDER_SIZE + SHAPE_SIZE + key.question_end - HEADER
    key.hash = hash_of(key.data, key.size)
    return True


cdef inline uint16_t* offsets_of(Reply* reply) noexcept nogil:
    return <uint16_t*>(reply + 1)


cdef inline uint8_t* key_of(Reply* reply) noexcept nogil:
    return <uint8_t*>(offsets_of(reply) + reply.ttl_count)


cdef inline Py_ssize_t bytes_of(Reply* reply) noexcept nogil:
    return sizeof(Reply) + 2 * reply.ttl_count + reply.key_size + reply.size


cdef void discard(Reply* reply) noexcept:
    Py_XDECREF(reply.on_repeat)
    free(reply)


cdef inline bint has_key(
    Reply* reply, uint32_t hash, const uint8_t* key, Py_ssize_t size
) noexcept nogil:
    return reply.hash == hash and reply.key_size == size and not memcmp(key_of(reply), key, size)


cdef void write_reply(
    Reply* reply, uint8_t* message, Py_ssize_t question_end, uint32_t ttl
) noexcept nogil:
    """Over the query, whose id and question stay."""
    cdef const uint8_t* stored = key_of(reply) + reply.key_size
    cdef uint8_t* field
    cdef Py_ssize_t index
    memcpy(message + 2, stored + 2, HEADER - 2)
    memcpy(message + question_end, stored + question_end, reply.size - question_end)
    for index in range(reply.ttl_count):
        field = message + offsets_of(reply)[index]
        field[0], field[1] = ttl >> 24, ttl >> 16 & 0xFF
        field[2], field[3] = ttl >> 8 & 0xFF, ttl & 0xFF


cdef class ReadyReplies:
    def __dealloc__(self):
        self.release()

    def clear(self):
        """`generation` tells whoever was working on a reply meanwhile not to keep it."""
        self.generation += 1
        self.release()

    def keep(
        self,
        bytes address not None,
        bytes query not None,
        bytes message not None,
        tuple ttl_offsets not None,
        uint32_t ttl,
        double stored_at,
        double until,
        on_repeat,
    ):
        """The TTLs were `ttl` at `stored_at`. An unusual query is not kept.

        `on_repeat`, unless None, is called for each use of the reply.
        """
        cdef uint8_t sender[SENDER_SIZE]
        cdef Key key
        cdef Py_ssize_t size = len(message), count = len(ttl_offsets), index
        write_sender(address, sender)
        if not read_key(sender, query, len(query), &key):
            return
        if not key.question_end <= size <= MAX_MESSAGE or count > size:
            raise ValueError("not a reply to this query")
        for index in ttl_offsets:
            if not key.question_end <= index <= size - 4:
                raise ValueError("a TTL lies outside the records")
        cdef Py_ssize_t needed = sizeof(Reply) + 2 * count + key.size + size
        if self.held_bytes + needed > MAX_BYTES:
            self.release()
        if self.slots == NULL:
            self.slots = <Reply**>calloc(MAX_REPLIES, sizeof(Reply*))
        cdef Reply* reply = <Reply*>malloc(needed) if self.slots else NULL
        if reply == NULL:
            raise MemoryError
        Py_INCREF(on_repeat)
        reply.on_repeat = <PyObject*>on_repeat
        reply.until = min(until, stored_at + ttl) if count else until
        reply.stored_at, reply.ttl, reply.hash = stored_at, ttl, key.hash
        reply.key_size, reply.size, reply.ttl_count = key.size, size, count
        for index in range(count):
            offsets_of(reply)[index] = ttl_offsets[index]
        memcpy(key_of(reply), key.data, key.size)
        memcpy(key_of(reply) + key.size, <const char*>message, size)
        cdef Reply** slot = self.slot_for(key.hash, key.data, key.size)
        if slot[0]:
            self.held_bytes -= bytes_of(slot[0])
            discard(slot[0])
        slot[0] = reply
        self.held_bytes += needed

    def answer(self, bytes address not None, bytes query not None, double now):
        """The reply to a query, or None if none is ready."""
        cdef uint8_t sender[SENDER_SIZE]
        cdef uint8_t message[MAX_MESSAGE]
        cdef Py_ssize_t size = min(len(query), MAX_MESSAGE)
        write_sender(address, sender)
        memcpy(message, <const char*>query, size)
        cdef Reply* reply = self.answer_in_place(sender, message, size, now)
        if reply == NULL:
            return None
        size, on_repeat = reply.size, <object>reply.on_repeat
        if on_repeat is not None:
            on_repeat()
        return message[:size]

    cdef Reply* answer_in_place(
        self, const uint8_t* sender, uint8_t* message, Py_ssize_t size, double now
    ) noexcept nogil:
        """NULL leaves the query untouched. `message` has room for MAX_MESSAGE bytes."""
        cdef Key key
        cdef Reply* reply
        cdef Py_ssize_t way
        cdef uint32_t age
        if self.slots == NULL or not read_key(sender, message, size, &key):
            return NULL
        for way in range(WAYS):
            reply = self.slots[(key.hash + way) & (MAX_REPLIES - 1)]
            if reply == NULL:
                break
            if has_key(reply, key.hash, key.data, key.size):
                if not reply.stored_at <= now < reply.until:
                    break
                age = <uint32_t>(now - reply.stored_at)
                write_reply(reply, message, key.question_end, reply.ttl - age)
                return reply
        return NULL

    cdef Reply** slot_for(self, uint32_t hash, const uint8_t* key, Py_ssize_t size) noexcept:
        """The key's own slot, an empty one, or that of the reply nearest its end."""
        cdef Reply** oldest = NULL
        cdef Reply** slot
        cdef Py_ssize_t way
        for way in range(WAYS):
            slot = &self.slots[(hash + way) & (MAX_REPLIES - 1)]
            if slot[0] == NULL or has_key(slot[0], hash, key, size):
                return slot
            if oldest == NULL or slot[0].until < oldest[0].until:
                oldest = slot
        return oldest

    cdef void release(self) noexcept:
        cdef Py_ssize_t index
        if self.slots:
            for index in range(MAX_REPLIES):
                if self.slots[index]:
                    discard(self.slots[index])
        free(self.slots)
        self.slots, self.held_bytes = NULL, 0
