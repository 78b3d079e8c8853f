# Carries judged UDP flows between the TUN and their outside sockets, with no Python.
#
# A shortcut joins one client port to one remote port. An outlet is an outside socket that the loop
# has lent out: a plain one, or one that is connected to a SOCKS5 relay.
#
# A datagram with no shortcut, in either direction, goes to the loop by the backlog.

cdef struct Entry:
    Ports ports
    Entry* next  # in its bucket
    int outlet
    int64_t outlet_number  # since a descriptor is used again
    bint is_socks
    size_t largest  # of its payloads
    bint has_failed  # so its datagrams go to the loop, which reports the error
    uint64_t sent
    uint64_t received
    uint64_t datagrams

ctypedef struct Outlet:
    int64_t number  # 0 while this descriptor is not lent
    Ports ports  # the client's half
    int raw  # for SOCKS, the raw socket that takes its replies; else -1
    size_t largest

cdef enum:
    BUCKET_BITS = 14
    READS = 32
    SLOT = 65600  # the sender's address, and then the largest datagram


cdef void put_address(uint8_t* mapped, const uint8_t* address, int size) noexcept nogil:
    memset(mapped, 0, 10)
    mapped[10] = mapped[11] = 0xFF
    memcpy(mapped + 16 - size, address, size)


cdef void read_ports(Ports* ports, const uint8_t* data, const Layout* layout) noexcept nogil:
    ports.address_size = layout.address_size
    put_address(ports.client, data + layout.source, layout.address_size)
    put_address(ports.remote, data + layout.source + layout.address_size, layout.address_size)
    ports.client_port, ports.remote_port = layout.source_port, layout.destination_port


cdef void send_counted(Entry* entry, Run* run) noexcept nogil:
    if send_to_relay(entry.outlet, run) if entry.is_socks else send_out(entry.outlet, run):
        entry.sent += run.size
        entry.datagrams += run.count
    else:
        entry.has_failed = True


cdef class Shortcut:
    """One flow on the fast path. Its counts outlast `close`."""

    cdef Entry entry
    cdef UdpFastPath fast_path

    @property
    def sent(self):
        return self.entry.sent

    @property
    def received(self):
        return self.entry.received

    @property
    def datagrams(self):
        return self.entry.datagrams

    def close(self):
        """Once this returns, the shortcut carries nothing more."""
        if self in self.fast_path.shortcuts:
            PyThread_acquire_lock(self.fast_path.lock, WAIT_LOCK)
            self.fast_path.place_of(&self.entry.ports)[0] = self.entry.next
            PyThread_release_lock(self.fast_path.lock)
            self.fast_path.shortcuts.remove(self)


cdef class UdpFastPath:
    cdef PyThread_type_lock lock  # over entries and outlets, and held while an outlet is in use
    cdef Entry** buckets
    cdef Outlet* outlets  # by descriptor
    cdef int outlet_count
    cdef int64_t last_number
    cdef dict handlers
    cdef set shortcuts
    cdef uint64_t seed
    cdef int tun, poll
    cdef uint16_t identity  # of the next IPv4 reply
    cdef Backlog backlog
    # Only the pump's thread uses these.
    cdef Run leaving
    cdef uint8_t* payloads
    cdef uint8_t* slots

    def __cinit__(self, int tun, int poll, Backlog backlog not None):
        self.tun, self.poll, self.backlog = tun, poll, backlog
        self.handlers, self.shortcuts = {}, set()
        self.seed = int.from_bytes(os.urandom(8), "big")
        self.lock = PyThread_allocate_lock()
        self.buckets = <Entry**>calloc(1 << BUCKET_BITS, sizeof(Entry*))
        self.payloads, self.slots = <uint8_t*>malloc(SLOT), <uint8_t*>malloc(READS * SLOT)
        if not (self.lock and self.buckets and self.payloads and self.slots):
            raise MemoryError

    def __dealloc__(self):
        free(self.buckets)
        free(self.outlets)
        free(self.payloads)
        free(self.slots)
        if self.lock:
            PyThread_free_lock(self.lock)

    def borrow(self, int descriptor, client, on_datagram, int raw=-1, size_t largest=MAX_PAYLOAD):
        """Starts reading a dual-stack socket for one client. False if it cannot.

        With `raw` it is a SOCKS relay's socket, and `on_datagram` gets the SOCKS headers too.
        """
        cdef bytes address = pack(client[0])
        cdef Outlet outlet
        cdef Outlet* grown
        self.last_number += 1
        memset(&outlet, 0, sizeof(outlet))
        outlet.number, outlet.ports.client_port = self.last_number, client[1]
        outlet.ports.address_size, outlet.raw, outlet.largest = len(address), raw, largest
        put_address(outlet.ports.client, address, len(address))
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        if descriptor >= self.outlet_count:
            grown = <Outlet*>realloc(self.outlets, 2 * (descriptor + 1) * sizeof(Outlet))
            if grown:
                memset(
                    grown + self.outlet_count,
                    0,
                    (2 * (descriptor + 1) - self.outlet_count) * sizeof(Outlet),
                )
                self.outlets, self.outlet_count = grown, 2 * (descriptor + 1)
        cdef bint taken = descriptor < self.outlet_count and watch(self.poll, descriptor) == 0
        if taken:
            self.outlets[descriptor] = outlet
        PyThread_release_lock(self.lock)
        if taken:
            self.handlers[outlet.number] = on_datagram
        return taken

    def give_back(self, int descriptor):
        """Once this returns, the socket may be closed. Its shortcuts carry nothing more."""
        if 0 <= descriptor < self.outlet_count and self.outlets[descriptor].number:
            del self.handlers[self.outlets[descriptor].number]
            PyThread_acquire_lock(self.lock, WAIT_LOCK)
            self.outlets[descriptor].number = 0
            epoll_ctl(self.poll, EPOLL_CTL_DEL, descriptor, NULL)
            PyThread_release_lock(self.lock)

    def open(self, int descriptor, remote):
        """A shortcut from a borrowed socket's client to `remote`; None if there cannot be one."""
        cdef bytes address = pack(remote[0])
        cdef Shortcut shortcut = Shortcut.__new__(Shortcut)
        if not (0 <= descriptor < self.outlet_count and self.outlets[descriptor].number):
            return None
        shortcut.fast_path, shortcut.entry.outlet = self, descriptor
        shortcut.entry.outlet_number = self.outlets[descriptor].number
        shortcut.entry.is_socks = self.outlets[descriptor].raw >= 0
        shortcut.entry.largest = self.outlets[descriptor].largest
        shortcut.entry.ports = self.outlets[descriptor].ports
        shortcut.entry.ports.remote_port = remote[1]
        put_address(shortcut.entry.ports.remote, address, len(address))
        cdef Entry** place = self.place_of(&shortcut.entry.ports)
        if place[0] or len(address) != shortcut.entry.ports.address_size:
            return None
        self.shortcuts.add(shortcut)
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        place[0] = &shortcut.entry
        self.send_waiting(&shortcut.entry)
        PyThread_release_lock(self.lock)
        return shortcut

    cdef void forward(self, Frame* frame, Py_ssize_t size, const Layout* layout) noexcept nogil:
        """Takes a UDP packet from the TUN. It may stay here until `flush`."""
        cdef Ports ports
        cdef Run* run = &self.leaving
        cdef size_t length = layout.length - layout.payload
        cdef bint has_shortcut = True
        cdef Entry* entry
        read_ports(&ports, frame.data, layout)
        if not (run.count and memcmp(&ports, &run.ports, sizeof(Ports)) == 0 and fits(run, length)):
            self.flush()
            run.ports = ports
            PyThread_acquire_lock(self.lock, WAIT_LOCK)
            entry = self.usable(&ports)
            has_shortcut = entry != NULL and length <= entry.largest
            if not has_shortcut:  # within the lock, or `send_waiting` could miss it
                self.backlog.push(FROM_TUN, frame, size)
            PyThread_release_lock(self.lock)
        if has_shortcut:
            memcpy(self.payloads + run.size, frame.data + layout.payload, length)
            extend(run, self.payloads + run.size, length)

    cdef void flush(self) noexcept nogil:
        cdef Entry* entry
        if self.leaving.count:
            PyThread_acquire_lock(self.lock, WAIT_LOCK)
            entry = self.usable(&self.leaving.ports)
            if entry:
                send_counted(entry, &self.leaving)
            PyThread_release_lock(self.lock)
            self.leaving.count = self.leaving.size = 0

    cdef void receive(self, int descriptor) noexcept nogil:
        """Reads a batch from an outlet."""
        cdef mmsghdr[READS] messages
        cdef iovec[READS] parts
        cdef Run run
        cdef Ports ports
        cdef Entry* entry
        cdef sockaddr_in6* sender
        cdef int at, count = 0
        cdef size_t size
        memset(messages, 0, sizeof(messages))
        for at in range(READS):
            sender = <sockaddr_in6*>(self.slots + at * SLOT)
            parts[at].iov_base, parts[at].iov_len = sender + 1, SLOT - sizeof(sockaddr_in6)
            messages[at].msg_hdr.msg_name = sender
            messages[at].msg_hdr.msg_namelen = sizeof(sockaddr_in6)
            messages[at].msg_hdr.msg_iov, messages[at].msg_hdr.msg_iovlen = &parts[at], 1
        run.count = run.size = 0
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        if self.outlets[descriptor].number:
            ports = self.outlets[descriptor].ports
            count = recvmmsg(descriptor, messages, READS, 0, NULL)
        for at in range(count):
            sender, size = <sockaddr_in6*>messages[at].msg_hdr.msg_name, messages[at].msg_len
            if self.outlets[descriptor].raw >= 0:
                if not self.take_from_relay(descriptor, socks.Span(<uint8_t*>(sender + 1), size)):
                    self.backlog.push(
                        self.outlets[descriptor].number, sender, sizeof(sockaddr_in6) + size
                    )
                continue
            memcpy(ports.remote, sender.sin6_addr.s6_addr, 16)
            ports.remote_port = ntohs(sender.sin6_port)
            entry = self.usable(&ports)
            if entry == NULL or entry.outlet != descriptor or size > MAX_PAYLOAD:
                self.backlog.push(
                    self.outlets[descriptor].number, sender, sizeof(sockaddr_in6) + size
                )
                continue
            if run.count and (memcmp(&ports, &run.ports, sizeof(Ports)) or not fits(&run, size)):
                send_in(self.tun, &run, &self.identity)
                run.count = run.size = 0
            run.ports = ports
            extend(&run, sender + 1, size)
            entry.received += size
            entry.datagrams += 1
        if run.count:
            send_in(self.tun, &run, &self.identity)
        PyThread_release_lock(self.lock)

    cdef bint take_from_relay(self, int descriptor, socks.Span datagram) noexcept nogil:
        """False if it is for the loop. It goes by loopback, which other firewalls let in."""
        cdef Outlet* outlet = &self.outlets[descriptor]
        cdef Ports ports = outlet.ports
        cdef socks.Target sender
        cdef Py_ssize_t start = socks.read_datagram(datagram, &sender)
        if start <= 0 or sender.kind == socks.NAME or sender.host.size != ports.address_size:
            return False
        put_address(ports.remote, sender.host.start, sender.host.size)
        ports.remote_port = sender.port
        cdef Entry* entry = self.usable(&ports)
        if entry == NULL or entry.outlet != descriptor or datagram.size - start > MAX_PAYLOAD:
            return False
        if not send_raw(outlet.raw, &ports, datagram.start + start, datagram.size - start):
            return False
        entry.received += datagram.size - start
        entry.datagrams += 1
        return True

    cdef deliver(self, const Queued* queued):
        """Gives the loop a datagram that came to an outlet and had no shortcut."""
        cdef sockaddr_in6* sender = <sockaddr_in6*>queued.data
        on_datagram = self.handlers.get(queued.source)
        if on_datagram is not None:
            on_datagram(
                queued.data[sizeof(sockaddr_in6):queued.size],
                unpack(sender.sin6_addr.s6_addr[:16]),
                ntohs(sender.sin6_port),
            )

    cdef Entry* usable(self, const Ports* ports) noexcept nogil:
        cdef Entry* entry = self.place_of(ports)[0]
        if entry and not entry.has_failed:
            if self.outlets[entry.outlet].number == entry.outlet_number:
                return entry
        return NULL

    cdef Entry** place_of(self, const Ports* ports) noexcept nogil:
        """The pointer to that shortcut's entry, or else the null that ends its bucket."""
        cdef uint64_t[5] words
        cdef uint64_t mixed = self.seed
        cdef int at
        memcpy(words, ports, sizeof(words))
        for at in range(5):
            mixed = (mixed ^ (mixed >> 29) ^ words[at]) * 0x9E3779B97F4A7C15ULL
        cdef Entry** place = &self.buckets[mixed >> (64 - BUCKET_BITS)]
        while place[0] and memcmp(&place[0].ports, ports, sizeof(Ports)):
            place = &place[0].next
        return place

    cdef void send_waiting(self, Entry* entry) noexcept nogil:
        """Sends what the backlog holds for a new shortcut, which later datagrams would overtake."""
        cdef Layout layout
        cdef Run run
        cdef uint8_t* data
        cdef sockaddr_in6* sender
        PyThread_acquire_lock(self.backlog.lock, WAIT_LOCK)
        cdef Queued* queued = self.backlog.first
        while queued and not entry.has_failed:
            data = queued.data + sizeof(VirtioHeader)
            if (
                queued.source == FROM_TUN
                and locate(data, queued.size - sizeof(VirtioHeader), &layout)
                and layout.protocol == UDP
                and not layout.is_fragment
            ):
                read_ports(&run.ports, data, &layout)
                if (
                    memcmp(&run.ports, &entry.ports, sizeof(Ports)) == 0
                    and <size_t>(layout.length - layout.payload) <= entry.largest
                ):
                    run.count = run.size = 0
                    extend(&run, data + layout.payload, layout.length - layout.payload)
                    send_counted(entry, &run)
                    queued.source = FROM_TUN if entry.has_failed else HANDLED
            elif queued.source == entry.outlet_number and not entry.is_socks:
                sender = <sockaddr_in6*>queued.data
                if (
                    ntohs(sender.sin6_port) == entry.ports.remote_port
                    and memcmp(sender.sin6_addr.s6_addr, entry.ports.remote, 16) == 0
                    and queued.size - sizeof(sockaddr_in6) <= MAX_PAYLOAD
                ):
                    run.ports, run.count, run.size = entry.ports, 0, 0
                    extend(&run, sender + 1, queued.size - sizeof(sockaddr_in6))
                    send_in(self.tun, &run, &self.identity)
                    entry.received += run.size
                    queued.source = HANDLED
            queued = queued.next
        PyThread_release_lock(self.backlog.lock)
