# cython: language_level=3
"""Parsers for what a SOCKS client sends (RFC 1928, RFC 1929, SOCKS4 and 4a).

The `read_` functions need no GIL and check the size before every byte they touch. Their Python
faces return the message's length and its fields, or None while more bytes are needed.
"""

cdef enum:
    MAX_TEXT = 255  # SOCKS4 ends its texts with a NUL, and sets no limit of its own


class Malformed(ValueError):
    """No further bytes can make this a valid message."""


class BadAddressType(Malformed):
    """The address is neither IPv4, IPv6 nor a name."""


# The field readers take the offset of a field, and return the offset after it.

cdef Py_ssize_t read_fixed(Span data, Py_ssize_t at, Py_ssize_t size, Span* field) noexcept nogil:
    if at + size > data.size:
        return INCOMPLETE
    field.start = data.start + at
    field.size = size
    return at + size


cdef Py_ssize_t read_counted(Span data, Py_ssize_t at, Span* field) noexcept nogil:
    if at >= data.size:
        return INCOMPLETE
    return read_fixed(data, at + 1, data.start[at], field)


cdef Py_ssize_t read_terminated(Span data, Py_ssize_t at, Span* field) noexcept nogil:
    cdef Py_ssize_t size
    for size in range(MAX_TEXT + 1):
        if at + size >= data.size:
            return INCOMPLETE
        if data.start[at + size] == 0:
            return read_fixed(data, at, size, field) + 1
    return MALFORMED


cdef Py_ssize_t read_target(Span data, Py_ssize_t at, Target* target) noexcept nogil:
    if at >= data.size:
        return INCOMPLETE
    target.kind = data.start[at]
    if target.kind == NAME:
        at = read_counted(data, at + 1, &target.host)
    elif target.kind == IPV4:
        at = read_fixed(data, at + 1, 4, &target.host)
    elif target.kind == IPV6:
        at = read_fixed(data, at + 1, 16, &target.host)
    else:
        return BAD_ADDRESS_TYPE
    if at == INCOMPLETE or at + 2 > data.size:
        return INCOMPLETE
    target.port = data.start[at] << 8 | data.start[at + 1]
    return at + 2


cdef inline bint wrong_version(Span data, int version) noexcept nogil:
    return data.size > 0 and data.start[0] != version


cdef Py_ssize_t read_greeting(Span data, Span* methods) noexcept nogil:
    if wrong_version(data, 5):
        return MALFORMED
    return read_counted(data, 1, methods)


cdef Py_ssize_t read_password(Span data, Span* user, Span* password) noexcept nogil:
    if wrong_version(data, 1):
        return MALFORMED
    cdef Py_ssize_t at = read_counted(data, 1, user)
    if at == INCOMPLETE:
        return INCOMPLETE
    return read_counted(data, at, password)


cdef Py_ssize_t read_request(Span data, int* command, Target* target) noexcept nogil:
    if wrong_version(data, 5):
        return MALFORMED
    if data.size < 2:
        return INCOMPLETE
    command[0] = data.start[1]
    return read_target(data, 3, target)


cdef Py_ssize_t read_request4(Span data, int* command, Target* target) noexcept nogil:
    cdef Span user
    if wrong_version(data, 4):
        return MALFORMED
    if read_fixed(data, 4, 4, &target.host) == INCOMPLETE:
        return INCOMPLETE
    command[0] = data.start[1]
    target.kind = IPV4
    target.port = data.start[2] << 8 | data.start[3]
    cdef Py_ssize_t at = read_terminated(data, 8, &user)
    cdef const unsigned char* address = target.host.start
    if at <= 0 or address[0] or address[1] or address[2] or not address[3]:
        return at
    target.kind = NAME  # 0.0.0.x announces that a name follows
    return read_terminated(data, at, &target.host)


cdef Py_ssize_t read_datagram(Span data, Target* target) noexcept nogil:
    if data.size > 2 and data.start[2] != 0:  # a fragment
        return MALFORMED
    return read_target(data, 3, target)


cdef inline Span span_of(bytes data):
    return Span(<const unsigned char*>data, len(data))


cdef inline bytes bytes_of(Span span):
    return span.start[:span.size]


cdef bint complete(Py_ssize_t result) except -1:
    if result == BAD_ADDRESS_TYPE:
        raise BadAddressType("unknown SOCKS address type")
    if result == MALFORMED:
        raise Malformed("malformed SOCKS message")
    return result != INCOMPLETE


cdef tuple fields_of(Target target):
    return target.kind == NAME, bytes_of(target.host), target.port


def parse_greeting(bytes data not None):
    cdef Span methods = Span(NULL, 0)
    cdef Py_ssize_t size = read_greeting(span_of(data), &methods)
    return (size, bytes_of(methods)) if complete(size) else None


def parse_password(bytes data not None):
    cdef Span user = Span(NULL, 0), password = Span(NULL, 0)
    cdef Py_ssize_t size = read_password(span_of(data), &user, &password)
    return (size, (bytes_of(user), bytes_of(password))) if complete(size) else None


def parse_request(bytes data not None):
    cdef int command = 0
    cdef Target target = Target(0, Span(NULL, 0), 0)
    cdef Py_ssize_t size = read_request(span_of(data), &command, &target)
    return (size, (command, fields_of(target))) if complete(size) else None


def parse_request4(bytes data not None):
    cdef int command = 0
    cdef Target target = Target(0, Span(NULL, 0), 0)
    cdef Py_ssize_t size = read_request4(span_of(data), &command, &target)
    return (size, (command, fields_of(target))) if complete(size) else None


def parse_datagram(bytes data not None):
    cdef Target target = Target(0, Span(NULL, 0), 0)
    cdef Py_ssize_t size = read_datagram(span_of(data), &target)
    if not complete(size):
        raise Malformed("truncated SOCKS datagram")
    return size, fields_of(target)
