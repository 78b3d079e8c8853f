# The loop's handle on the workers' shared state. It implements `interface.Acceptor`.

BATCH_SECONDS = 0.025  # waking the loop for each flow would cost more than the flow's records

cdef enum:
    MAX_UNCOLLECTED = 20_000
    SATURATED = 255
    UNTOUCHED_DESCRIPTORS = 512  # an eighth of the limit at most: half of what flows must spare


cdef Endpoint endpoint_of(tuple given):
    cdef Endpoint endpoint
    cdef bytes address = pack(given[0])
    set_endpoint(&endpoint, address, len(address), given[1])
    return endpoint


cdef object as_socket(int fd):
    return socket.socket(-1, c.SOCK_STREAM | c.SOCK_NONBLOCK, 0, fd)


cdef class NativeAcceptor:
    cdef Shared* shared
    cdef object loop, timer, classifier, start_workers, collect
    cdef list epolls, node_names
    cdef dict node_numbers
    cdef dict on_stalled  # by listener
    cdef public object on_new_flows, on_handover

    def __cinit__(self, start_workers, collect):
        cdef c.pthread_rwlockattr_t fair
        self.shared = <Shared*>calloc(1, sizeof(Shared))
        if self.shared == NULL:
            raise MemoryError()
        c.pthread_rwlockattr_init(&fair)
        c.prefer_writers(&fair)
        c.pthread_rwlock_init(&self.shared.lock, &fair)
        c.pthread_mutex_init(&self.shared.new_flows_lock, NULL)
        c.pthread_mutex_init(&self.shared.leases.lock, NULL)
        for index in range(MAX_LISTENERS):
            self.shared.listeners[index].fd = -1
        self.node_names, self.node_numbers = [None], {}
        self.start_workers, self.collect = start_workers, collect
        self.epolls, self.on_stalled = [], {}
        self.loop = asyncio.get_running_loop()
        self.shared.notify_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.loop.add_reader(self.shared.notify_fd, self._on_notified)

    def __dealloc__(self):
        if not self.epolls:  # else workers that were never stopped still use it
            free(self.shared)

    def listen(self, listener, int ingress, on_stalled):
        cdef int fd = listener.fileno()
        self.start_workers()
        index = next((each for each in range(MAX_LISTENERS) if each not in self.on_stalled), None)
        if index is None or not self.epolls or not 0 <= ingress < INGRESSES:
            return False
        tune(fd, interface.KEEPALIVE_IDLE)  # accepted sockets inherit it
        self.on_stalled[index] = on_stalled
        allowed = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1 << 30)
        ceiling = allowed - min(<int>UNTOUCHED_DESCRIPTORS, allowed // 8)
        c.shared_swap(&self.shared.descriptor_ceiling, ceiling)
        c.pthread_rwlock_wrlock(&self.shared.lock)
        self.shared.listeners[index] = Listener(fd, ingress, 0)
        c.pthread_rwlock_unlock(&self.shared.lock)
        for epoll in self.epolls:
            if not watch_listener(self.shared, index, epoll):
                self.stop_listening(listener)
                return False
        return True

    def stop_listening(self, listener):
        cdef int index, fd = listener.fileno()
        for index in range(MAX_LISTENERS):
            if self.shared.listeners[index].fd == fd >= 0:
                self._stop(index)

    def set_access(self, int ingress, int access):
        if not 0 <= ingress < INGRESSES:
            raise ValueError(f"there is no ingress {ingress}")
        c.pthread_rwlock_wrlock(&self.shared.lock)
        self.shared.access[ingress] = access
        c.pthread_rwlock_unlock(&self.shared.lock)

    def suspend(self):
        c.pthread_rwlock_wrlock(&self.shared.lock)
        self.shared.classifier = NULL
        self.shared.generation += 1
        revoke_leases(&self.shared.leases)
        c.pthread_rwlock_unlock(&self.shared.lock)
        self.classifier = None
        self.catch_up()

    def resume(self, policy):
        cdef NativeClassifier classifier = <NativeClassifier?>policy.classifier
        cdef uint16_t port
        self.suspend()  # so that no worker reads what is written next
        every_port = policy.sniffed_ports is None
        memset(self.shared.ports, PORT_SNIFFED if every_port else 0, sizeof(self.shared.ports))
        for port in policy.sniffed_ports or ():
            self.shared.ports[port] |= PORT_SNIFFED
        for port in policy.ports_for_any_name:
            self.shared.ports[port] |= PORT_TAKES_NAMES
        for port in policy.own_ports:
            self.shared.ports[port] |= PORT_OWN
        for family, network in enumerate(policy.stand_ins):
            ends = network.network_address.packed, network.broadcast_address.packed
            for end, address in enumerate(ends):
                memcpy(self.shared.stand_ins[family][end], <const char*>address, len(address))
        self.shared.direct_rule = policy.direct_rule
        self.shared.mark = -1 if policy.mark is None else policy.mark
        self.shared.redirect_mark, self.shared.mark_mask = policy.redirect_mark, policy.mark_mask
        self.classifier = classifier
        c.pthread_rwlock_wrlock(&self.shared.lock)
        self.shared.classifier = <void*>classifier
        c.pthread_rwlock_unlock(&self.shared.lock)

    def lease_action(self, uint32_t rule, way, double seconds):
        cdef Lease lease
        if self.classifier is not None:
            make_action_key(&lease.key, action_of(self.shared, rule))
            self.put(&lease, way, seconds)

    def lease_name(self, source, str name not None, uint16_t port, way, double seconds):
        cdef Lease lease
        cdef Endpoint client = endpoint_of((source, 0))
        cdef bytes encoded = name.encode()
        if len(encoded) <= SNIFF_NAME_SIZE:
            make_name_key(&lease.key, &client, encoded, len(encoded), port)
            self.put(&lease, way, seconds)

    def lease_flow(self, client, target, way, double seconds):
        cdef Lease lease
        cdef Endpoint near = endpoint_of(client), far = endpoint_of(target)
        make_flow_key(&lease.key, &near, &far)
        self.put(&lease, way, seconds)

    def revoke_leases(self):
        revoke_leases(&self.shared.leases)

    def note_named(self, bytes address not None, bint named):
        cdef uint8_t* slot = named_slot(self.shared, address, len(address))
        if slot[0] != SATURATED:
            c.shared_set_byte(slot, slot[0] + (1 if named else -1))

    def leave_room(self, int flows):
        c.shared_swap(&self.shared.room, min(flows, <int>MAX_UNCOLLECTED))

    def catch_up(self):
        if self.collect is not None:
            self.collect()

    def stop_all(self):
        for index in list(self.on_stalled):
            self._stop(index)
        self.suspend()

    def close(self):
        """For the relay, once its workers have stopped."""
        if self.timer is not None:
            self.timer.cancel()
        self.loop.remove_reader(self.shared.notify_fd)
        os.close(self.shared.notify_fd)
        self.epolls, self.collect = [], None

    def _stop(self, int index):
        del self.on_stalled[index]
        c.pthread_rwlock_wrlock(&self.shared.lock)
        for epoll in self.epolls:
            unwatch_listener(self.shared, index, epoll)
        self.shared.listeners[index] = Listener(-1, 0, 0)
        c.pthread_rwlock_unlock(&self.shared.lock)

    def _on_notified(self):
        os.eventfd_read(self.shared.notify_fd)
        self.timer = self.loop.call_later(BATCH_SECONDS, self._read_batch)

    def _read_batch(self):
        c.shared_swap(&self.shared.notified, False)
        self.catch_up()
        for index, on_stalled in list(self.on_stalled.items()):
            if error := c.shared_get(&self.shared.listeners[index].error):
                self._stop(index)
                on_stalled(OSError(error, os.strerror(error)))

    cdef int put(self, Lease* lease, object way, double seconds) except -1:
        cdef bytes login
        memset(&lease.way, 0, sizeof(Way))
        lease.login.size, lease.until = 0, milliseconds() + <int64_t>(seconds * 1000)
        lease.way.was_resolved, lease.way.has_fallback = way.was_resolved, way.has_fallback
        if way.address:
            lease.way.address = endpoint_of((way.address, 0))
        if way.outlet is not None:
            node, lease.way.outlet_port, login = way.outlet
            if len(login) > MAX_LOGIN:
                raise ValueError("the outlet's login is too long")
            if node not in self.node_numbers:
                self.node_numbers[node] = len(self.node_names)
                self.node_names.append(node)
            lease.way.node, lease.login.size = self.node_numbers[node], len(login)
            memcpy(lease.login.data, <const char*>login, len(login))
        if seconds <= 0:
            lease.until = 0
        put_lease(&self.shared.leases, lease)
        return 0

    cdef int add_worker(self, int epoll) except -1:
        """Has a new worker watch the listeners."""
        self.epolls.append(epoll)
        c.shared_add(&self.shared.workers, 1)
        for index in self.on_stalled:
            if not watch_listener(self.shared, index, epoll):
                c.shared_swap(&self.shared.listeners[index].error, errno)
        return 0

    cdef object new_flow_of(self, Connection* connection, object link):
        cdef Pending* pending = connection.pending
        name = pending.name[:pending.name_size].decode("ascii") or None
        return NewFlow(
            pending.ingress,
            as_tuple(&pending.client),
            as_tuple(&pending.local),
            name if pending.by_name else as_tuple(&pending.target)[0],
            pending.target.port,
            pending.started,
            pending.sniffed,
            name,
            pending.nameless,
            pending.by_name,
            as_tuple(&pending.way.address)[0] if pending.way.address.size else None,
            pending.way.was_resolved,
            pending.was_expected,
            self.node_names[pending.way.node],
            link,
        )

    cdef object handover_of(self, Connection* connection):
        cdef Pending* pending = connection.pending
        cdef Side* client = &connection.client
        return Handover(
            pending.ingress,
            as_socket(client.fd),
            as_tuple(&pending.peer),
            client.held[client.held_start:client.held_end],
            pending.greeted,
            self.new_flow_of(connection, None) if pending.requested else None,
            pending.answered,
            0 if pending.way.has_fallback else pending.error,
        )
