# cython: language_level=3, boundscheck=False, wraparound=False
"""A netfilter queue: packets wait in their hook until the daemon lets them go on or drops them.

With no daemon, or a full queue, the kernel drops them. The flags that would let them pass instead
must never be set. Packets are read, and their verdicts sent, in batches.
"""

from libc.errno cimport ENOBUFS, errno
from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset
from posix.uio cimport iovec
from posix.unistd cimport write

from turnout.ext.packets cimport Layout, Packet, get32, locate, packet_of, put16
from turnout.tun.syscalls_linux cimport htonl, htons, mmsghdr, recvmmsg

import asyncio
import contextlib
import logging
import os
import socket
import struct

from turnout.core import marks
from turnout.core.errors import Failure
from turnout.firewall.netlink import REQUEST, attribute, netfilter_socket

log = logging.getLogger(__name__)

MAX_QUEUED = 8192

cdef enum:  # from linux/netfilter/nfnetlink_queue.h and linux/netfilter.h
    PACKET_MESSAGE = 0x300
    VERDICT_MESSAGE = 0x301
    PACKET_HEADER = 1
    VERDICT_HEADER = 2
    MARK = 3
    OUT_LINK = 6
    PAYLOAD = 10
    USER = 16
    POSTROUTING = 4
    DROP = 0
    REPEAT = 4

cdef enum:
    BATCH = 32
    SLOT = 66560  # the longest copy of a packet, and its attributes
    ATTRIBUTES_AT = 20

_CONFIGURE, _ACKNOWLEDGE, _ERROR = 0x302, 4, 2
_COMMAND, _PARAMETERS, _MAX_LENGTH, _MASK, _FLAGS = 1, 2, 3, 4, 5
_BIND, _COPY_PACKET, _KEEP_SEGMENTS_JOINED, _TELL_USER = 1, 2, 4, 8
_SO_RCVBUFFORCE = 33
_BUFFER_BYTES = 16 << 20

cdef uint32_t OUR_BITS = marks.MASK


cdef struct Attribute:
    uint16_t size
    uint16_t kind


cdef struct Verdict:
    uint32_t size
    uint16_t kind
    uint16_t flags
    uint32_t[2] sequence_and_sender
    uint16_t family_and_version
    uint16_t queue
    Attribute header
    uint32_t verdict
    uint32_t packet
    Attribute mark_header
    uint32_t mark


cdef class Queued:
    cdef readonly Packet packet
    cdef readonly uint32_t link
    cdef readonly bint is_leaving, has_user
    cdef readonly uint32_t mark
    cdef uint32_t number


cdef class Queue:
    cdef object on_packet, netlink
    cdef int descriptor, waiting
    cdef uint16_t number
    cdef bint is_reading
    cdef uint8_t* slots
    cdef Verdict[BATCH] verdicts

    def __init__(self, uint16_t number, on_packet):
        self.number, self.on_packet = number, on_packet
        self.slots = <uint8_t*>malloc(BATCH * SLOT)
        if self.slots == NULL:
            raise MemoryError
        self.netlink = _bind(number)
        self.descriptor = self.netlink.fileno()
        asyncio.get_running_loop().add_reader(self.descriptor, self._read)

    def __dealloc__(self):
        free(self.slots)

    def repeat(self, Queued queued not None, uint32_t mark):
        """Lets the packet meet its hook again, with that mark."""
        self.judge(queued.number, REPEAT, queued.mark & ~OUR_BITS | mark)

    def drop(self, Queued queued not None):
        self.judge(queued.number, DROP, 0)

    def close(self):
        """What still waits is dropped."""
        asyncio.get_running_loop().remove_reader(self.descriptor)
        self.netlink.close()
        self.descriptor = -1

    def _read(self):
        cdef mmsghdr[BATCH] messages
        cdef iovec[BATCH] parts
        cdef int at, count
        memset(messages, 0, sizeof(messages))
        for at in range(BATCH):
            parts[at].iov_base, parts[at].iov_len = self.slots + at * SLOT, SLOT
            messages[at].msg_hdr.msg_iov, messages[at].msg_hdr.msg_iovlen = &parts[at], 1
        count = recvmmsg(self.descriptor, messages, BATCH, 0, NULL)
        if count < 0 and errno == ENOBUFS:  # some were dropped, and their senders try again
            count = recvmmsg(self.descriptor, messages, BATCH, 0, NULL)
        self.is_reading = True
        try:
            for at in range(count):
                self.deliver(self.slots + at * SLOT, messages[at].msg_len)
        finally:
            self.is_reading = False
            self.flush()

    cdef int deliver(self, uint8_t* message, uint32_t size) except -1:
        cdef Attribute* field
        cdef uint8_t* value
        cdef uint32_t at = ATTRIBUTES_AT
        # Anything else says that a verdict came too late: the packet went with its link.
        if size < at or (<uint16_t*>message)[2] != PACKET_MESSAGE:
            return 0
        cdef Queued queued = Queued.__new__(Queued)
        while at + sizeof(Attribute) <= size:
            field, value = <Attribute*>(message + at), message + at + sizeof(Attribute)
            if field.size < sizeof(Attribute) or at + field.size > size:
                break
            if field.kind == PACKET_HEADER:
                queued.number, queued.is_leaving = get32(value), value[6] == POSTROUTING
            elif field.kind == MARK:
                queued.mark = get32(value)
            elif field.kind == OUT_LINK:
                queued.link = get32(value)
            elif field.kind == USER:
                queued.has_user = True
            elif field.kind == PAYLOAD:
                queued.packet = parse_copy(value, field.size - sizeof(Attribute))
            at += (field.size + 3) & ~3
        if queued.packet is None:
            self.judge(queued.number, DROP, 0)
            return 0
        try:
            self.on_packet(queued)
        except Exception:  # or it would keep its place in the queue for good
            log.exception("a queued packet could not be judged")
            self.judge(queued.number, DROP, 0)
        return 0

    cdef void judge(self, uint32_t packet, uint32_t verdict, uint32_t mark) noexcept:
        cdef Verdict* message = &self.verdicts[self.waiting]
        memset(message, 0, sizeof(Verdict))
        message.size, message.kind, message.flags = sizeof(Verdict), VERDICT_MESSAGE, 1
        message.queue = htons(self.number)
        message.header = Attribute(12, VERDICT_HEADER)
        message.verdict, message.packet = htonl(verdict), htonl(packet)
        message.mark_header, message.mark = Attribute(8, MARK), htonl(mark)
        self.waiting += 1
        if self.waiting == BATCH or not self.is_reading:
            self.flush()

    cdef void flush(self) noexcept:
        cdef size_t size = self.waiting * sizeof(Verdict)
        self.waiting = 0
        if size:
            with nogil:  # the packets go their whole way within this call
                size = write(self.descriptor, self.verdicts, size)


cdef Packet parse_copy(uint8_t* data, int size):
    """The kernel cuts short the copy of a run of segments that is over 64 KiB."""
    cdef Layout layout
    if size >= 0xFF00:
        if data[0] >> 4 == 6:
            put16(data + 4, size - 40)
        else:
            put16(data + 2, size)
    return packet_of(data[:layout.length], &layout) if locate(data, size, &layout) else None


def _bind(number):
    flags = (_KEEP_SEGMENTS_JOINED | _TELL_USER).to_bytes(4)
    settings = (
        attribute(_COMMAND, bytes([_BIND, 0, 0, 0]))
        + attribute(_PARAMETERS, struct.pack("!IB", 0xFFFF, _COPY_PACKET))
        + attribute(_MAX_LENGTH, MAX_QUEUED.to_bytes(4))
        + attribute(_MASK, flags)
        + attribute(_FLAGS, flags)
    )
    header = struct.pack("=IHH10x", 20 + len(settings), _CONFIGURE, REQUEST | _ACKNOWLEDGE)
    netlink = netfilter_socket()
    try:
        with contextlib.suppress(PermissionError):  # in a user namespace
            netlink.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        netlink.send(header + number.to_bytes(2) + settings)
        kind, code = struct.unpack_from("=4xH10xi", netlink.recv(SLOT))
        if kind == _ERROR and code:
            raise OSError(-code, os.strerror(-code))
    except OSError as error:
        netlink.close()
        raise Failure(
            f"cannot open netfilter queue {number} ({error.strerror}). It needs the kernel's "
            "nfnetlink_queue, and no other program may use that number"
        ) from None
    netlink.setblocking(False)
    return netlink
