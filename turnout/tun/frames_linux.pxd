# What is read from the TUN and written to it: a virtio header, and then a packet.

from libc.stdint cimport uint8_t, uint16_t

cdef enum:
    NEEDS_CHECKSUM = 1
    UDP_SEGMENTATION = 5

ctypedef packed struct VirtioHeader:
    uint8_t flags
    uint8_t segmentation
    uint16_t header_size
    uint16_t segment_size
    uint16_t checksum_start
    uint16_t checksum_offset

ctypedef packed struct Frame:
    VirtioHeader header
    uint8_t data[65600]
