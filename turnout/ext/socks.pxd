# Each reader returns the length of the message at the start of `data`, or one of these.
cdef enum:
    INCOMPLETE = 0
    MALFORMED = -1
    BAD_ADDRESS_TYPE = -2

cdef enum:
    IPV4 = 1
    NAME = 3
    IPV6 = 4

cdef struct Span:  # points into the caller's buffer
    const unsigned char* start
    Py_ssize_t size

cdef struct Target:
    int kind
    Span host
    int port

cdef Py_ssize_t read_greeting(Span data, Span* methods) noexcept nogil
cdef Py_ssize_t read_password(Span data, Span* user, Span* password) noexcept nogil
cdef Py_ssize_t read_request(Span data, int* command, Target* target) noexcept nogil
cdef Py_ssize_t read_request4(Span data, int* command, Target* target) noexcept nogil
cdef Py_ssize_t read_datagram(Span data, Target* target) noexcept nogil
