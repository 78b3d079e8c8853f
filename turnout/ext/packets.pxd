from libc.stdint cimport uint8_t, uint16_t, uint32_t

cdef enum:
    TCP = 6
    UDP = 17
    FIN = 1
    SYN = 2
    RST = 4
    ACK = 16

ctypedef struct Layout:
    int address_size
    int source  # offsets into the packet; the destination follows the source
    int transport
    int payload
    int length
    uint8_t protocol
    uint8_t flags
    uint16_t source_port
    uint16_t destination_port
    bint is_fragment

cdef class Packet:
    cdef readonly bytes data
    cdef readonly str source, destination
    cdef Layout layout

cdef bint locate(const uint8_t* data, Py_ssize_t size, Layout* layout) noexcept nogil
cdef uint32_t add_words(uint32_t total, const uint8_t* data, Py_ssize_t size) noexcept nogil
cdef Packet packet_of(bytes data, Layout* layout)
cdef void rewrite_tcp(
    uint8_t* data, const Layout* layout, const uint8_t* addresses,
    uint16_t source_port, uint16_t destination_port, bint partial_checksum,
) noexcept nogil


cdef inline uint16_t get16(const uint8_t* at) noexcept nogil:
    return at[0] << 8 | at[1]


cdef inline uint32_t get32(const uint8_t* at) noexcept nogil:
    return <uint32_t>get16(at) << 16 | get16(at + 2)


cdef inline void put16(uint8_t* at, uint16_t value) noexcept nogil:
    at[0] = value >> 8
    at[1] = value & 0xFF
