# cython: language_level=3, boundscheck=False, wraparound=False
"""Reads the TUN. Translated TCP goes back, judged UDP takes the fast path, Python gets the rest.

Each packet follows a virtio header, so the kernel hands over TCP in runs of up to 64 KiB and
leaves their checksums unfinished. The event loop does the reading while most that come are first
packets, which spares each a wake-up. Otherwise `start` moves it to a thread without the GIL.
"""

from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_release_lock, PyThread_type_lock,
)
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint64_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcmp, memcpy, memset
from posix.uio cimport iovec
from posix.unistd cimport read, write

from turnout.ext cimport socks
from turnout.ext.packets cimport UDP, Layout, add_words, locate, packet_of, put16
from turnout.ext.translation cimport Translation
from turnout.tun.frames_linux cimport NEEDS_CHECKSUM, Frame, VirtioHeader
from turnout.tun.runs_linux cimport (
    MAX_PAYLOAD, Ports, Run, extend, fits, send_in, send_out, send_raw, send_to_relay,
)
from turnout.tun.syscalls_linux cimport (
    EPOLL_CLOEXEC, EPOLL_CTL_DEL, epoll_create1, epoll_ctl, epoll_event, epoll_wait, eventfd_write,
    mmsghdr, ntohs, recvmmsg, sockaddr_in6, watch,
)

import os
import threading

from turnout.core.addresses import pack, unpack

include "backlog_linux.pxi"
include "udp_fastpath_linux.pxi"

cdef enum:
    BATCH = 64


cdef void finish_checksum(Frame* frame, int length) noexcept nogil:
    cdef int start = frame.header.checksum_start
    cdef int field = start + frame.header.checksum_offset
    if field + 2 <= length:
        put16(
            frame.data + field,
            (~add_words(0, frame.data + start, length - start) & 0xFFFF) or 0xFFFF,
        )


cdef class Pump:
    cdef int tun, poll, stopper, error
    cdef Translation translation
    cdef Backlog backlog
    cdef readonly UdpFastPath fast_path  # None once it is closed
    cdef object thread
    cdef Frame frame

    def __init__(self, int tun, Translation translation not None):
        self.tun, self.translation, self.backlog = tun, translation, Backlog()
        self.stopper, self.poll = -1, epoll_create1(EPOLL_CLOEXEC)
        if self.poll < 0:
            raise OSError(errno, os.strerror(errno))
        self.fast_path = UdpFastPath(self.tun, self.poll, self.backlog)

    @property
    def outlets(self):
        """Until `start`: readable when `drain` has work from the outside sockets."""
        return self.poll

    @property
    def has_thread(self):
        return self.thread is not None

    @property
    def descriptor(self):
        """Readable when `drain` has work. `start` changes it."""
        return self.tun if self.thread is None else self.backlog.wake_fd

    def start(self):
        """After a failure, call `close`."""
        self.backlog.wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.stopper = os.eventfd(0, os.EFD_CLOEXEC)
        if watch(self.poll, self.tun) or watch(self.poll, self.stopper):
            raise OSError(errno, os.strerror(errno))
        thread = threading.Thread(target=self._run, name="pump", daemon=True)
        thread.start()
        self.thread = thread

    def close(self):
        if self.thread is not None and self.stopper >= 0:
            eventfd_write(self.stopper, 1)
            self.thread.join()
        if self.fast_path is not None:
            self.fast_path.poll = -1
            self.fast_path = None
        for descriptor in (self.backlog.wake_fd, self.stopper, self.poll):
            if descriptor >= 0:
                os.close(descriptor)
        self.backlog.wake_fd = self.stopper = self.poll = -1

    def drain(self, bint from_outlets=False):
        """Returns a batch of the packets that belong to no session and no shortcut."""
        cdef list unclaimed = []
        cdef Layout layout
        cdef Queued* queued
        cdef Frame* frame
        if self.thread is None and self.fast_path is not None:
            if from_outlets:
                self.serve_once(0)
            else:
                self.read_batch()
        if self.error:
            raise OSError(self.error, os.strerror(self.error))
        # With no thread, nothing would call again for the rest.
        for _ in range(MAX_PACKETS if self.thread is None else BATCH):
            queued = self.backlog.pop()
            if queued == NULL:
                break
            try:
                if queued.source == FROM_TUN:
                    frame = <Frame*>queued.data
                    locate(frame.data, queued.size - sizeof(VirtioHeader), &layout)
                    if frame.header.flags & NEEDS_CHECKSUM:
                        finish_checksum(frame, layout.length)
                    unclaimed.append(packet_of(frame.data[:layout.length], &layout))
                elif queued.source != HANDLED:
                    self.fast_path.deliver(queued)
            finally:
                free(queued)
        return unclaimed

    def _run(self):
        with nogil:
            while not self.error and self.serve_once(-1):
                self.backlog.wake()
            eventfd_write(self.backlog.wake_fd, 1)

    cdef bint serve_once(self, int timeout) noexcept nogil:
        """False when it is told to stop."""
        cdef epoll_event[BATCH] events
        cdef int at, count = epoll_wait(self.poll, events, BATCH, timeout)
        for at in range(count):
            if events[at].data.fd == self.stopper:
                return False
            if events[at].data.fd == self.tun:
                self.read_batch()
            else:
                self.fast_path.receive(events[at].data.fd)
        return True

    cdef void read_batch(self) noexcept nogil:
        cdef Frame* frame = &self.frame
        cdef Layout layout
        cdef Py_ssize_t size
        cdef int _
        for _ in range(BATCH):
            size = read(self.tun, frame, sizeof(Frame))
            if size < 0:
                if errno != EAGAIN and errno != EINTR:
                    self.error = errno
                break
            if not locate(frame.data, size - <Py_ssize_t>sizeof(VirtioHeader), &layout):
                continue
            if layout.protocol == UDP and not layout.is_fragment:
                self.fast_path.forward(frame, size, &layout)
            elif self.translation.translate(
                frame.data, &layout, frame.header.flags & NEEDS_CHECKSUM
            ):
                size = write(self.tun, frame, size)  # TCP resends what this loses
            else:
                self.backlog.push(FROM_TUN, frame, size)
        self.fast_path.flush()
