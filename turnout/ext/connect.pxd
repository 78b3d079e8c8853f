from turnout.ext.socks cimport Span, Target

# Whether the name is already in the one spelling that the rules see.
cdef bint is_plain_name(Span name) noexcept nogil

# Returns the length of the head, INCOMPLETE, or MALFORMED for whatever is not a plain CONNECT.
# The target's kind is always NAME, and its host has yet to be checked.
cdef Py_ssize_t read_connect(Span data, Target* target) noexcept nogil
