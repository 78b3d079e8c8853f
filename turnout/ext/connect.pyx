# cython: language_level=3
"""Reads an HTTP CONNECT as browsers and libraries write it, with no GIL.

It accepts only a part of what the proxy's own parser does, and leaves the rest to that one.
"""

from libc.string cimport memchr, memcmp

from turnout.ext.socks cimport INCOMPLETE, MALFORMED, NAME

cdef enum:
    MAX_NAME = 253
    MAX_LABEL = 63

cdef enum Field:
    UNUSUAL
    HOST
    IGNORED


cdef bint is_plain_name(Span name) noexcept nogil:
    cdef Py_ssize_t at, label = 0
    cdef unsigned char letter
    for at in range(name.size):
        letter = name.start[at]
        if letter == b"." and 0 < at - label <= MAX_LABEL:
            label = at + 1
        elif not (b"a" <= letter <= b"z" or b"0" <= letter <= b"9" or letter in b"-_"):
            return False
    if name.size > MAX_NAME or not 0 < name.size - label <= MAX_LABEL:
        return False
    return not b"0" <= name.start[label] <= b"9"  # such as 127.1, which resolvers take for a number


cdef bint has_field(Span line, const char* name) noexcept nogil:
    """`name` is in lower case, and ends with its colon."""
    cdef Py_ssize_t at = 0
    cdef unsigned char letter
    while name[at]:
        if at == line.size:
            return False
        letter = line.start[at]
        if (letter + 32 if b"A" <= letter <= b"Z" else letter) != name[at]:
            return False
        at += 1
    return True


cdef Field field_of(Span line) noexcept nogil:
    if has_field(line, b"host:"):
        return HOST
    if (
        has_field(line, b"user-agent:")
        or has_field(line, b"proxy-connection:")
        or has_field(line, b"connection:")
        or has_field(line, b"accept:")
    ):
        return IGNORED
    return UNUSUAL


cdef Py_ssize_t read_line(Span data, Py_ssize_t at, Span* line) noexcept nogil:
    """Returns the offset after its CRLF."""
    line.start, line.size = data.start + at, 0
    while at < data.size and 0x20 <= data.start[at] < 0x7F:
        at += 1
        line.size += 1
    if at == data.size or data.start[at] == b"\r" and at + 1 == data.size:
        return INCOMPLETE
    return at + 2 if data.start[at] == b"\r" and data.start[at + 1] == b"\n" else MALFORMED


cdef bint read_authority(Span authority, Target* target) noexcept nogil:
    cdef const unsigned char* digit = <const unsigned char*>memchr(
        authority.start, b":", authority.size
    )
    cdef const unsigned char* end = authority.start + authority.size
    if digit == NULL or end - digit > 6:
        return False
    target.kind, target.port = NAME, 0
    target.host = Span(authority.start, digit - authority.start)
    while digit + 1 < end:
        digit += 1
        if not b"0" <= digit[0] <= b"9":
            return False
        target.port = target.port * 10 + digit[0] - 48
    return 0 < target.port < 65536


cdef Py_ssize_t read_connect(Span data, Target* target) noexcept nogil:
    cdef Span line
    cdef Field field
    cdef int hosts = 0
    if memcmp(data.start, <const char*>b"CONNECT ", min(data.size, 8)):
        return MALFORMED
    cdef Py_ssize_t at = read_line(data, 0, &line)
    if at <= 0:
        return at
    if (
        line.size < 18
        or memcmp(line.start + line.size - 9, <const char*>b" HTTP/1.", 8)
        or line.start[line.size - 1] not in b"01"
        or not read_authority(Span(line.start + 8, line.size - 17), target)
    ):
        return MALFORMED
    while True:
        at = read_line(data, at, &line)
        if at <= 0 or line.size == 0:
            return at
        field = field_of(line)
        hosts += field == HOST
        if field == UNUSUAL or hosts > 1:
            return MALFORMED


def is_plain(bytes name not None):
    return is_plain_name(Span(<const unsigned char*>name, len(name)))


def parse_connect(bytes data not None):
    cdef Target target = Target(0, Span(NULL, 0), 0)
    cdef Py_ssize_t size = read_connect(Span(<const unsigned char*>data, len(data)), &target)
    return (size, target.host.start[:target.host.size], target.port) if size > 0 else None
