from libc.stdint cimport uint8_t


cdef enum:
    SNIFF_INCOMPLETE = -1
    SNIFF_NO_NAME = 0
    SNIFF_NAME_SIZE = 253
    SNIFF_LIMIT = 32768

# Looks for a name in the first bytes of a TCP stream. Writes it to `name`, which has room for
# SNIFF_NAME_SIZE bytes, and returns its length; or SNIFF_NO_NAME, or SNIFF_INCOMPLETE.
cdef int sniff_name(const uint8_t* data, size_t size, char* name) noexcept nogil
