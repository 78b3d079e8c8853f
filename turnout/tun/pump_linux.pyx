# cython: language_level=3, boundscheck=False, wraparound=False
"""Reads the TUN. Packets of translated sessions go straight back; the others go to Python.

Each packet follows a virtio header, so the kernel hands over TCP in runs of up to 64 KiB and
leaves their checksums unfinished.
"""

from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport uint8_t, uint16_t
from posix.unistd cimport read, write

from turnout.ext.packets cimport Layout, add_words, locate, packet_of, put16
from turnout.ext.translation cimport Translation

import os

cdef enum:
    NEEDS_CHECKSUM = 1
    BATCH = 64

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


cdef void finish_checksum(Frame* frame, int length) noexcept nogil:
    cdef int start = frame.header.checksum_start
    cdef int field = start + frame.header.checksum_offset
    if field + 2 <= length:
        put16(
            frame.data + field,
            (~add_words(0, frame.data + start, length - start) & 0xFFFF) or 0xFFFF,
        )


cdef class Pump:
    cdef int descriptor
    cdef Translation translation
    cdef Frame frame

    def __init__(self, int descriptor, Translation translation not None):
        self.descriptor, self.translation = descriptor, translation

    def drain(self):
        """Handles a batch of waiting packets, and returns those that belong to no session."""
        cdef list unclaimed = []
        cdef Layout layout
        cdef Py_ssize_t size
        cdef bint partial
        cdef int _
        for _ in range(BATCH):
            size = read(self.descriptor, &self.frame, sizeof(Frame))
            if size < 0:
                if errno == EAGAIN or errno == EINTR:
                    break
                raise OSError(errno, os.strerror(errno))
            if not locate(self.frame.data, size - <Py_ssize_t>sizeof(VirtioHeader), &layout):
                continue
            partial = self.frame.header.flags & NEEDS_CHECKSUM
            if self.translation.translate(self.frame.data, &layout, partial):
                size = write(self.descriptor, &self.frame, size)  # TCP resends what this loses
                continue
            if partial:
                finish_checksum(&self.frame, layout.length)
            unclaimed.append(packet_of(self.frame.data[:layout.length], &layout))
        return unclaimed
