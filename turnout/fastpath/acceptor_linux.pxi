# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Python's side of what the workers take in themselves; see `intake.Reception`."""

import asyncio
import os
import resource
import socket

from turnout.relay import interface
from turnout.relay.intake import Arrival, Handover

from libc.errno cimport errno
from libc.stdint cimport uint8_t, uint16_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from turnout.ext.classifier cimport NativeClassifier
from turnout.relay cimport system_linux as c
from turnout.relay.admission_linux cimport named_slot
from turnout.relay.connection_linux cimport Connection, tune
from turnout.relay.doors_linux cimport unwatch_door, watch_door
from turnout.relay.endpoints_linux cimport as_tuple
from turnout.relay.front_linux cimport (
    ENTRANCES,
    MAX_DOORS,
    PORT_OWN,
    PORT_SNIFFED,
    Door,
    Front,
    Visit,
)
from turnout.relay.pump_linux cimport Side

BATCH_SECONDS = 0.01  # waking the loop for each flow would cost more than the flow's records

cdef enum:
    MAX_UNCOLLECTED = 20_000
    SATURATED = 255
    UNTOUCHED_DESCRIPTORS = 512  # an eighth of the limit at most: half of what flows must spare


cdef class NativeReception:
    def __cinit__(self, start_workers, collect):
        cdef c.pthread_rwlockattr_t fair
        self.front = <Front*>calloc(1, sizeof(Front))
        if self.front == NULL:
            raise MemoryError()
        c.pthread_rwlockattr_init(&fair)
        c.prefer_writers(&fair)
        c.pthread_rwlock_init(&self.front.lock, &fair)
        c.pthread_mutex_init(&self.front.arrivals_lock, NULL)
        for index in range(MAX_DOORS):
            self.front.doors[index].fd = -1
        self.start_workers, self.collect = start_workers, collect
        self.epolls, self.on_stalled = [], {}
        self.loop = asyncio.get_running_loop()
        self.front.news_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.loop.add_reader(self.front.news_fd, self._on_news)

    def __dealloc__(self):
        if not self.epolls:  # else workers that were never stopped still use it
            free(self.front)

    def listen(self, listener, int entrance, on_stalled):
        cdef int fd = listener.fileno()
        self.start_workers()
        index = next((each for each in range(MAX_DOORS) if each not in self.on_stalled), None)
        if index is None or not self.epolls or not 0 <= entrance < ENTRANCES:
            return False
        tune(fd, interface.KEEPALIVE_IDLE)  # accepted sockets inherit it
        self.on_stalled[index] = on_stalled
        allowed = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1 << 30)
        ceiling = allowed - min(<int>UNTOUCHED_DESCRIPTORS, allowed // 8)
        c.shared_swap(&self.front.descriptor_ceiling, ceiling)
        c.pthread_rwlock_wrlock(&self.front.lock)
        self.front.doors[index] = Door(fd, entrance, 0)
        c.pthread_rwlock_unlock(&self.front.lock)
        for epoll in self.epolls:
            if not watch_door(self.front, index, epoll):
                self.stop_listening(listener)
                return False
        return True

    def stop_listening(self, listener):
        cdef int index, fd = listener.fileno()
        for index in range(MAX_DOORS):
            if self.front.doors[index].fd == fd >= 0:
                self._shut(index)

    def admit(self, int entrance, int access):
        if not 0 <= entrance < ENTRANCES:
            raise ValueError(f"there is no entrance {entrance}")
        c.pthread_rwlock_wrlock(&self.front.lock)
        self.front.access[entrance] = access
        c.pthread_rwlock_unlock(&self.front.lock)

    def suspend(self):
        c.pthread_rwlock_wrlock(&self.front.lock)
        self.front.classifier = NULL
        c.pthread_rwlock_unlock(&self.front.lock)
        self.classifier = None
        self.catch_up()

    def resume(self, policy):
        cdef NativeClassifier classifier = <NativeClassifier?>policy.classifier
        cdef uint16_t port
        self.suspend()  # so that no worker reads what is written next
        every_port = policy.sniffed_ports is None
        memset(self.front.ports, PORT_SNIFFED if every_port else 0, sizeof(self.front.ports))
        for port in policy.sniffed_ports or ():
            self.front.ports[port] |= PORT_SNIFFED
        for port in policy.own_ports:
            self.front.ports[port] |= PORT_OWN
        self.front.direct_rule = policy.direct_rule
        self.front.mark = -1 if policy.mark is None else policy.mark
        self.front.redirect_mark, self.front.mark_mask = policy.redirect_mark, policy.mark_mask
        self.classifier = classifier
        c.pthread_rwlock_wrlock(&self.front.lock)
        self.front.classifier = <void*>classifier
        c.pthread_rwlock_unlock(&self.front.lock)

    def note_named(self, bytes address not None, bint named):
        cdef uint8_t* slot = named_slot(self.front, address, len(address))
        if slot[0] != SATURATED:
            c.shared_set_byte(slot, slot[0] + (1 if named else -1))

    def leave_room(self, int flows):
        c.shared_swap(&self.front.room, min(flows, <int>MAX_UNCOLLECTED))

    def catch_up(self):
        if self.collect is not None:
            self.collect()

    def shut_doors(self):
        for index in list(self.on_stalled):
            self._shut(index)
        self.suspend()

    def close(self):
        """For the relay, once its workers have stopped."""
        if self.timer is not None:
            self.timer.cancel()
        self.loop.remove_reader(self.front.news_fd)
        os.close(self.front.news_fd)
        self.epolls, self.collect = [], None

    def _shut(self, int index):
        del self.on_stalled[index]
        c.pthread_rwlock_wrlock(&self.front.lock)
        for epoll in self.epolls:
            unwatch_door(self.front, index, epoll)
        self.front.doors[index] = Door(-1, 0, 0)
        c.pthread_rwlock_unlock(&self.front.lock)

    def _on_news(self):
        os.eventfd_read(self.front.news_fd)
        self.timer = self.loop.call_later(BATCH_SECONDS, self._read_news)

    def _read_news(self):
        c.shared_swap(&self.front.news_told, False)
        self.catch_up()
        for index, on_stalled in list(self.on_stalled.items()):
            if error := c.shared_get(&self.front.doors[index].error):
                self._shut(index)
                on_stalled(OSError(error, os.strerror(error)))

    cdef int welcome(self, int epoll) except -1:
        """Has a new worker watch the doors."""
        self.epolls.append(epoll)
        c.shared_add(&self.front.workers, 1)
        for index in self.on_stalled:
            if not watch_door(self.front, index, epoll):
                c.shared_swap(&self.front.doors[index].error, errno)
        return 0

    cdef object arrival_of(self, Connection* connection, object link):
        cdef Visit* visit = connection.visit
        host, port = as_tuple(&visit.target)
        return Arrival(
            visit.entrance,
            as_tuple(&visit.client),
            as_tuple(&visit.local),
            host,
            port,
            visit.started,
            visit.sniffed,
            visit.name[:visit.name_size].decode("ascii") or None,
            visit.nameless,
            link,
        )

    cdef object handover_of(self, Connection* connection):
        cdef Visit* visit = connection.visit
        cdef Side* client = &connection.client
        return Handover(
            visit.entrance,
            socket.socket(-1, c.SOCK_STREAM | c.SOCK_NONBLOCK, 0, client.fd),
            as_tuple(&visit.peer),
            client.held[client.held_start:client.held_end],
            visit.greeted,
            self.arrival_of(connection, None) if visit.requested else None,
            visit.answered,
            visit.error,
        )
