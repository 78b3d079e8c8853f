# cython: language_level=3, boundscheck=False, wraparound=False
"""Reads the server's name from a TLS ClientHello or an HTTP/1 request."""

from libc.stdint cimport uint8_t
from libc.string cimport memchr, memcmp

MAX_HELLO = SNIFF_LIMIT

cdef enum:
    HANDSHAKE_RECORD = 22
    MAX_RECORD = 16384
    CLIENT_HELLO = 1
    SERVER_NAME = 0
    MAX_LABEL = 63
    MAX_METHOD = 20
    MAX_SCHEME = 8
    MAX_BLANK_PREFIX = 4
    READING = 1


cdef inline uint8_t lower(uint8_t c) noexcept nogil:
    return c + 32 if c'A' <= c <= c'Z' else c


cdef inline bint is_letter(uint8_t c) noexcept nogil:
    return c'a' <= lower(c) <= c'z'


cdef bint is_number(const char* label, size_t size) noexcept nogil:
    cdef bint hexadecimal = size >= 2 and label[0] == c'0' and label[1] == c'x'
    cdef size_t i
    for i in range(2 if hexadecimal else 0, size):
        if not (c'0' <= label[i] <= c'9' or hexadecimal and c'a' <= label[i] <= c'f'):
            return False
    return True


cdef int normalise(const uint8_t* text, size_t size, char* name) noexcept nogil:
    cdef size_t i, label = 0
    cdef uint8_t c
    if size and text[size - 1] == c'.':
        size -= 1
    if size > SNIFF_NAME_SIZE:
        return SNIFF_NO_NAME
    for i in range(size):
        c = lower(text[i])
        if c == c'.':
            if i == label:
                return SNIFF_NO_NAME
            label = i + 1
        elif i - label >= MAX_LABEL:
            return SNIFF_NO_NAME
        elif not (is_letter(c) or c'0' <= c <= c'9' or c == c'-' or c == c'_'):
            return SNIFF_NO_NAME
        name[i] = c
    # A name that ends in a number is one of the many spellings of an IPv4 address.
    if label == size or is_number(name + label, size - label):
        return SNIFF_NO_NAME
    return <int>size


# Walks a handshake message across record boundaries. After the first failure `status` holds the
# result and every read gives zero, so that a parser need not check each step.
cdef struct Reader:
    const uint8_t* data
    size_t size
    size_t at
    size_t record_left
    size_t field_left  # of the innermost length-prefixed field
    int status


cdef void fail(Reader* r, int status) noexcept nogil:
    if r.status == READING:
        r.status = status


cdef void open_record(Reader* r) noexcept nogil:
    cdef const uint8_t* header = r.data + r.at
    cdef size_t have = r.size - r.at
    if have > 0 and header[0] != HANDSHAKE_RECORD or have > 1 and header[1] != 3:
        fail(r, SNIFF_NO_NAME)
    elif have < 5:
        fail(r, SNIFF_INCOMPLETE)
    else:
        r.at += 5
        r.record_left = header[3] << 8 | header[4]
        if not 0 < r.record_left <= MAX_RECORD:
            fail(r, SNIFF_NO_NAME)


cdef void skip(Reader* r, size_t count) noexcept nogil:
    cdef size_t step
    if count > r.field_left:
        fail(r, SNIFF_NO_NAME)
    while count and r.status == READING:
        if r.record_left == 0:
            open_record(r)
        elif r.at == r.size:
            fail(r, SNIFF_INCOMPLETE)
        else:
            step = min(count, r.record_left, r.size - r.at)
            r.at += step
            r.record_left -= step
            r.field_left -= step
            count -= step


cdef size_t number(Reader* r, int width) noexcept nogil:
    cdef size_t value = 0
    for _ in range(width):
        skip(r, 1)
        if r.status != READING:
            return 0
        value = value << 8 | r.data[r.at - 1]
    return value


cdef void expect(Reader* r, size_t byte) noexcept nogil:
    if number(r, 1) != byte:
        fail(r, SNIFF_NO_NAME)


cdef void enter(Reader* r, int width) noexcept nogil:
    """Confines the reader to the field whose length comes next."""
    cdef size_t size = number(r, width)
    if size > r.field_left:
        fail(r, SNIFF_NO_NAME)
    r.field_left = size


cdef int tls_name(const uint8_t* data, size_t size, bint in_records, char* name) noexcept nogil:
    cdef size_t unlimited = <size_t>-1
    cdef Reader r = Reader(data, size, 0, 0 if in_records else unlimited, unlimited, READING)
    cdef uint8_t text[SNIFF_NAME_SIZE + 1]
    cdef size_t i, length
    expect(&r, CLIENT_HELLO)
    enter(&r, 3)
    expect(&r, 3)
    skip(&r, 1 + 32)  # minor version, random
    skip(&r, number(&r, 1))  # session id
    skip(&r, number(&r, 2))  # cipher suites
    skip(&r, number(&r, 1))  # compression methods
    enter(&r, 2)  # extensions
    while number(&r, 2) != SERVER_NAME:
        skip(&r, number(&r, 2))
    enter(&r, 2)  # the extension
    enter(&r, 2)  # its list of names
    expect(&r, 0)  # a host name
    enter(&r, 2)
    length = r.field_left
    if length > sizeof(text):
        fail(&r, SNIFF_NO_NAME)
    else:
        for i in range(length):
            text[i] = <uint8_t>number(&r, 1)
    return normalise(text, length, name) if r.status == READING else r.status


cdef inline const uint8_t* find(const uint8_t* at, const uint8_t* end, int byte) noexcept nogil:
    return <const uint8_t*>memchr(at, byte, end - at)


cdef inline bint is_blank(uint8_t c) noexcept nogil:
    return c == c' ' or c == c'\t' or c == c'\r'


cdef int authority_name(const uint8_t* at, const uint8_t* end, char* name) noexcept nogil:
    cdef const uint8_t* colon
    while at < end and is_blank(at[0]):
        at += 1
    while at < end and is_blank((end - 1)[0]):
        end -= 1
    colon = find(at, end, c':')
    if colon == NULL:
        return normalise(at, end - at, name)
    while end - 1 > colon:
        end -= 1
        if not c'0' <= end[0] <= c'9':
            return SNIFF_NO_NAME
    return normalise(at, colon - at, name)


cdef int target_name(const uint8_t* start, const uint8_t* end, char* name) noexcept nogil:
    """The name in what follows the `://` of a URL."""
    cdef const uint8_t* at = start
    while at < end and at[0] not in b"/?# ":
        if at[0] == c'@':
            start = at + 1
        at += 1
    return authority_name(start, at, name)


cdef int host_header_name(const uint8_t* at, const uint8_t* end, char* name) noexcept nogil:
    cdef const uint8_t* line_end
    while True:
        line_end = find(at, end, c'\n')
        if line_end == NULL:
            return SNIFF_INCOMPLETE
        if line_end == at or line_end == at + 1 and at[0] == c'\r':
            return SNIFF_NO_NAME
        if (
            line_end - at >= 5 and at[4] == c':' and lower(at[0]) == c'h'
            and lower(at[1]) == c'o' and lower(at[2]) == c's' and lower(at[3]) == c't'
        ):
            return authority_name(at + 5, line_end, name)
        at = line_end + 1


cdef int http_name(const uint8_t* data, size_t size, char* name) noexcept nogil:
    cdef const uint8_t* end = data + size
    cdef const uint8_t* at = data
    cdef const uint8_t* authority = NULL
    cdef const uint8_t* start
    cdef const uint8_t* line_end
    cdef const uint8_t* version_end
    while at < end and at - data < MAX_BLANK_PREFIX and at[0] in b"\r\n":
        at += 1
    start = at
    while at < end and (c'A' <= at[0] <= c'Z' or at > start and at[0] in b"-_"):
        at += 1
        if at - start > MAX_METHOD:
            return SNIFF_NO_NAME
    if at == end:
        return SNIFF_INCOMPLETE
    if at == start or at[0] != c' ':
        return SNIFF_NO_NAME
    at += 1
    if at - start == 8 and memcmp(start, b"CONNECT ", 8) == 0:
        authority = at
    elif at < end and at[0] not in b"/*":
        start = at
        while at < end and at - start < MAX_SCHEME and is_letter(at[0]):
            at += 1
        if memcmp(at, b"://", min(3, end - at)) != 0:
            return SNIFF_NO_NAME
        if end - at < 3:
            return SNIFF_INCOMPLETE
        authority = at + 3
    line_end = find(at, end, c'\n')
    if line_end == NULL:
        return SNIFF_INCOMPLETE
    version_end = line_end
    while version_end > at and is_blank((version_end - 1)[0]):
        version_end -= 1
    if version_end - at < 9 or memcmp(version_end - 9, b" HTTP/1.", 8) != 0:
        return SNIFF_NO_NAME
    if authority != NULL:  # servers prefer it to the Host header
        return target_name(authority, line_end, name)
    return host_header_name(line_end + 1, end, name)


cdef inline int within_limit(int result, size_t size) noexcept nogil:
    return SNIFF_NO_NAME if result == SNIFF_INCOMPLETE and size == SNIFF_LIMIT else result


cdef int sniff_name(const uint8_t* data, size_t size, char* name) noexcept nogil:
    size = min(size, <size_t>SNIFF_LIMIT)
    if size and data[0] == HANDSHAKE_RECORD:
        return within_limit(tls_name(data, size, True, name), size)
    return within_limit(http_name(data, size, name), size)


cdef object as_result(int result, const char* name):
    return None if result == SNIFF_NO_NAME else name[:max(result, 0)].decode("ascii")


def stream_name(bytes data not None):
    """The name in a TCP stream's first bytes: None if it has none, empty if more could tell."""
    cdef char name[SNIFF_NAME_SIZE]
    return as_result(sniff_name(data, len(data), name), name)


def hello_name(bytes data not None):
    """The same for a ClientHello outside any record, as QUIC carries it."""
    cdef char name[SNIFF_NAME_SIZE]
    cdef size_t size = min(len(data), SNIFF_LIMIT)
    return as_result(within_limit(tls_name(data, size, False, name), size), name)
