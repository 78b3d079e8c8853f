# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The Linux relay: hands sockets to worker threads, and reports their ends on the loop.

The same threads run the TCP fast path, so its parts are compiled into this extension. All parts
share the imports below, and each declares its types before the parts that use them.
"""

import asyncio
import logging
import os
import resource
import socket

from turnout.core.addresses import pack
from turnout.fastpath.interface import NewFlow, Handover
from turnout.relay import interface
from turnout.relay.sockets import reset

cimport cython
from libc.errno cimport EAGAIN, ECONNABORTED, EINPROGRESS, EMFILE, ETIMEDOUT, errno
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memchr, memcmp, memcpy, memset, strlen
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.time cimport CLOCK_MONOTONIC, CLOCK_REALTIME, clock_gettime, timespec
from posix.unistd cimport close, read

from turnout.ext cimport socks
from turnout.ext.classifier cimport (
    FACT_ADDRESS,
    FACT_MAC,
    FACT_NAME,
    FACT_OWNER,
    FACT_PORT,
    FACT_PROTOCOL,
    FACT_SOURCE,
    FACT_SOURCE_PORT,
    FACT_TRANSPORT,
    JUDGED,
    TRANSPORT_TCP,
    FlowFacts,
    NativeClassifier,
    Outcome,
)
from turnout.ext.connect cimport is_plain_name, read_connect
from turnout.ext.sniff cimport SNIFF_INCOMPLETE, SNIFF_NAME_SIZE, SNIFF_NO_NAME, sniff_name
from turnout.firewall.origin_linux cimport Ends, find_origin
from turnout.relay cimport system_linux as c
from turnout.relay.system_linux cimport counter_get, pthread_mutex_t, pthread_rwlock_t, pthread_t

include "queues_linux.pxi"
include "endpoints_linux.pxi"
include "pipes_linux.pxi"
include "pump_linux.pxi"
include "../fastpath/leases_linux.pxi"
include "../fastpath/shared_linux.pxi"
include "connection_linux.pxi"
include "../fastpath/decide_linux.pxi"
include "../fastpath/handshakes_linux.pxi"
include "../fastpath/pending_linux.pxi"
include "../fastpath/listeners_linux.pxi"
include "../fastpath/acceptor_linux.pxi"
include "worker_linux.pxi"

cdef enum:
    MAX_WORKERS = 16
    MAX_PIPES = 32  # half of the default quota that all of a user's programs share

log = logging.getLogger(__name__)


@cython.final
cdef class NativeLink:
    cdef Connection* connection  # NULL once the link has ended
    cdef Worker* worker
    cdef uint64_t final_sent, final_received
    cdef bint is_closed, is_returned
    cdef public object done, on_hello

    @property
    def ended(self):
        return self.connection == NULL and not self.is_returned

    @property
    def sent(self):
        if self.connection == NULL:
            return self.final_sent
        return counter_get(&self.connection.client.count)

    @property
    def received(self):
        if self.connection == NULL:
            return self.final_received
        return counter_get(&self.connection.upstream.count)

    def close(self):
        self.is_closed = True
        if self.connection != NULL:
            submit(self.worker, self.connection, True)


cdef Connection* connection_with(bytes to_upstream, bytes to_client) except NULL:
    cdef Connection* connection = new_connection()
    if connection == NULL:
        raise MemoryError()
    if not (
        hold(&connection.client, to_upstream, len(to_upstream))
        and hold(&connection.upstream, to_client, len(to_client))
    ):
        free_connection(connection)
        raise MemoryError()
    connection.client.count = len(to_upstream)
    connection.upstream.count = len(to_client)
    return connection


@cython.final
cdef class NativeRelay:
    cdef readonly NativeAcceptor acceptor
    cdef object loop
    cdef dict links  # by the address of their connection
    cdef Worker* workers[MAX_WORKERS]
    cdef size_t loads[MAX_WORKERS]
    cdef int started, worker_limit, done_fd
    cdef bint closed, warned

    def __init__(self):
        self.loop = asyncio.get_running_loop()
        self.links = {}
        self.worker_limit = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
        self.done_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.loop.add_reader(self.done_fd, self._on_retired)
        self.acceptor = NativeAcceptor(self._start_workers, self._collect)

    def join(self, client, upstream, to_upstream, to_client, done):
        cdef NativeLink link = NativeLink()
        cdef int chosen = -1 if self.closed else self.choose_worker()
        if chosen < 0:
            link.final_sent, link.final_received = len(to_upstream), len(to_client)
            reset(client)
            reset(upstream)
            self.loop.call_soon(done)
            return link
        link.connection = connection_with(bytes(to_upstream), bytes(to_client))
        link.connection.client.fd = client.detach()
        link.connection.upstream.fd = upstream.detach()
        link.worker = self.workers[chosen]
        link.done = done
        self.links[<uintptr_t>link.connection] = link
        self.loads[chosen] += 1
        submit(link.worker, link.connection, False)
        return link

    def close(self):
        if self.closed:
            return
        self.closed = True
        self.loop.remove_reader(self.done_fd)
        self.acceptor.stop_all()
        for link in self.links.values():
            link.close()
        for i in range(self.started):
            with nogil:
                stop_worker(self.workers[i])
        self._collect()
        self.acceptor.close()
        for i in range(self.started):
            free_worker(self.workers[i])
        self.started = 0
        os.close(self.done_fd)

    def _on_retired(self):
        os.eventfd_read(self.done_fd)
        self._collect()

    def _start_workers(self):
        while not self.closed and self.started < self.worker_limit and self.add_worker():
            pass

    def _collect(self):
        cdef Queue[MAX_WORKERS] retired
        cdef NativeLink link
        cdef list handovers = [], returned = []
        # In this order, so that no flow's end is seen before its beginning.
        for i in range(self.started):
            retired[i] = collect(self.workers[i])
        new_flows = self.take_new_flows()
        for i in range(self.started):
            while retired[i].first != NULL:
                self.retire(<Connection*>pop(&retired[i]), i, handovers, returned)
        if self.acceptor.on_new_flows is not None:
            self.acceptor.on_new_flows(new_flows)
        for link, client, unread, upstream in returned:
            if self.closed or link.is_closed:
                reset(client)
                reset(upstream)
                self.loop.call_soon(link.done)
            else:
                link.on_hello(client, unread, upstream)
            link.done = link.on_hello = None
        for handover in handovers:
            if self.closed:
                reset(handover.socket)
            else:
                self.acceptor.on_handover(handover)

    cdef int choose_worker(self) except -2:
        """The least loaded, or a new one if all are in use. -1 if there is none to be had."""
        cdef int i, chosen = -1
        for i in range(self.started):
            if chosen < 0 or self.loads[i] < self.loads[chosen]:
                chosen = i
        if self.started == self.worker_limit or chosen >= 0 and self.loads[chosen] == 0:
            return chosen
        return self.started - 1 if self.add_worker() else chosen

    cdef bint add_worker(self) except -1:
        cdef Worker* worker
        try:
            worker = start_worker(
                self.started, self.acceptor.shared, self.done_fd, MAX_PIPES // self.worker_limit
            )
        except OSError as error:
            if not self.warned:
                log.warning("cannot start a relay thread: %s", error.strerror)
            self.warned = True
            return False
        self.warned = False
        self.workers[self.started] = worker
        self.started += 1
        self.acceptor.add_worker(worker.context.epoll)
        return True

    cdef list take_new_flows(self):
        cdef Shared* shared = self.acceptor.shared
        cdef list new_flows = []
        cdef NativeLink link
        c.pthread_mutex_lock(&shared.new_flows_lock)
        cdef Queue opened = take_all(&shared.new_flows)
        c.pthread_mutex_unlock(&shared.new_flows_lock)
        while opened.first != NULL:
            link = NativeLink()
            link.connection = <Connection*>pop(&opened)
            link.worker = self.workers[link.connection.pending.worker]
            self.links[<uintptr_t>link.connection] = link
            self.loads[link.connection.pending.worker] += 1
            new_flows.append(self.acceptor.new_flow_of(link.connection, link))
        return new_flows

    cdef int retire(
        self, Connection* connection, int worker, list handovers, list returned
    ) except -1:
        cdef Side* client = &connection.client
        cdef NativeLink link = self.links.pop(<uintptr_t>connection, None)
        if connection.pending != NULL and connection.pending.stage == HANDED_OVER:
            handovers.append(self.acceptor.handover_of(connection))
        elif connection.pending != NULL and connection.pending.stage == RETURNED:
            self.loads[worker] -= 1
            link.connection, link.is_returned = NULL, True
            first = client.held[client.held_start:client.held_end]
            returned.append((link, as_socket(client.fd), first, as_socket(connection.upstream.fd)))
        else:
            self.loads[worker] -= 1
            link.final_sent = connection.client.count
            link.final_received = connection.upstream.count
            link.connection = NULL
            if link.done is not None:
                self.loop.call_soon(link.done)
            link.done = link.on_hello = None
        free_connection(connection)
        return 0
