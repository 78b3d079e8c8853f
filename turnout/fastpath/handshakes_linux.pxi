# Speaks SOCKS5 and HTTP CONNECT to a client, and SOCKS5 to an engine, in their plainest forms.

cdef enum Heard:
    NOT_YET
    UNDERSTOOD
    UNUSUAL  # nothing of it has been consumed

cdef enum:
    CONNECT = 1
    NO_PASSWORD = 0
    OUTLET_REPLY = 14  # to the greeting, the login and the request, with an IPv4 address

cdef const char* ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


cdef inline socks.Span unread(const Side* client) noexcept nogil:
    return socks.Span(
        <const uint8_t*>client.held + client.held_start, client.held_end - client.held_start
    )


cdef void send_reply(Side* client, const void* message, ssize_t size) noexcept nogil:
    """A new socket has room for a short message, so anything less means that it is dead."""
    if c.send(client.fd, message, size, c.MSG_NOSIGNAL) != size:
        mark_broken(client)


cdef int put_endpoint(uint8_t* field, const Endpoint* endpoint, uint16_t port) noexcept nogil:
    field[0] = socks.IPV4 if endpoint.size == 4 else socks.IPV6
    memcpy(field + 1, endpoint.address, endpoint.size)
    field[1 + endpoint.size], field[2 + endpoint.size] = port >> 8, port & 0xFF
    return 3 + endpoint.size


cdef void grant(Connection* connection) noexcept nogil:
    cdef uint8_t[22] reply
    cdef Endpoint bound
    connection.pending.answered = True
    if connection.pending.ingress == HTTP:
        send_reply(&connection.client, ESTABLISHED, strlen(ESTABLISHED))
        return
    memset(&bound, 0, sizeof(bound))
    if connection.upstream.fd < 0 or not find_local(connection.upstream.fd, &bound):
        bound.size = 4
    memcpy(reply, b"\5\0\0", 3)
    send_reply(&connection.client, reply, 3 + put_endpoint(reply + 3, &bound, bound.port))


cdef Heard take_greeting(Connection* connection) noexcept nogil:
    cdef Pending* pending = connection.pending
    cdef socks.Span methods, data = unread(&connection.client)
    if pending.ingress == MIXED and data.size:  # no HTTP method begins like a version of SOCKS
        pending.ingress = SOCKS if data.start[0] in (4, 5) else HTTP
    if pending.ingress == HTTP:
        return UNDERSTOOD
    cdef Py_ssize_t size = socks.read_greeting(data, &methods)
    if size <= 0 or memchr(methods.start, NO_PASSWORD, methods.size) == NULL:
        return NOT_YET if size == socks.INCOMPLETE else UNUSUAL
    connection.client.held_start += size
    send_reply(&connection.client, <const char*>b"\5\0", 2)
    pending.greeted = True
    return UNDERSTOOD


cdef bint take_host(Pending* pending, const socks.Target* target) noexcept nogil:
    cdef char[16] text
    cdef uint8_t[4] address
    if target.kind != socks.NAME:
        set_endpoint(&pending.target, target.host.start, target.host.size, target.port)
        return True
    if is_plain_name(target.host):
        memcpy(pending.name, target.host.start, target.host.size)
        pending.by_name, pending.name_size = True, target.host.size
        pending.target.port = target.port
        return True
    if target.host.size >= <Py_ssize_t>sizeof(text):
        return False
    memcpy(text, target.host.start, target.host.size)
    text[target.host.size] = 0
    if <Py_ssize_t>strlen(text) < target.host.size or c.inet_pton(c.AF_INET, text, address) != 1:
        return False
    set_endpoint(&pending.target, address, 4, target.port)
    return True


cdef Heard take_request(Connection* connection) noexcept nogil:
    cdef Pending* pending = connection.pending
    cdef socks.Target target
    cdef int command = CONNECT
    cdef Py_ssize_t size
    if pending.ingress == HTTP:
        size = read_connect(unread(&connection.client), &target)
    else:
        size = socks.read_request(unread(&connection.client), &command, &target)
    if not (size > 0 and command == CONNECT and target.port and take_host(pending, &target)):
        return NOT_YET if size == socks.INCOMPLETE else UNUSUAL
    connection.client.held_start += size
    pending.requested = True
    return UNDERSTOOD


cdef bint ask_outlet(Connection* connection, const Login* login) noexcept nogil:
    """Sends its whole side of the exchange at once. On loopback, `connect` has already finished."""
    cdef Pending* pending = connection.pending
    cdef uint8_t[MAX_LOGIN + SNIFF_NAME_SIZE + 8] message
    cdef uint16_t port = pending.target.port
    cdef int size = login.size + 3
    memcpy(message, login.data, login.size)
    memcpy(message + login.size, b"\5\1\0", 3)
    if not pending.by_name:
        size += put_endpoint(message + size, &pending.target, port)
    elif pending.way.address.size:
        size += put_endpoint(message + size, &pending.way.address, port)
    else:
        message[size], message[size + 1] = socks.NAME, pending.name_size
        memcpy(message + size + 2, pending.name, pending.name_size)
        size += pending.name_size + 4
        message[size - 2], message[size - 1] = port >> 8, port & 0xFF
    return c.send(connection.upstream.fd, message, size, c.MSG_NOSIGNAL) == size


cdef Heard take_outlet_reply(Connection* connection) noexcept nogil:
    cdef Pending* pending = connection.pending
    cdef Side* outlet = &connection.upstream
    cdef ssize_t size, room = sizeof(pending.reply) - pending.reply_size
    if not outlet.readable:
        return NOT_YET
    size = c.recv(outlet.fd, pending.reply + pending.reply_size, room, 0)
    if size <= 0:
        outlet.readable = False
        return NOT_YET if size < 0 and errno == EAGAIN else UNUSUAL
    outlet.readable = size == room or outlet.closing or outlet.urgent
    pending.reply_size += size
    if memcmp(pending.reply, b"\5\2\1\0\5\0\0", min(pending.reply_size, 7)):
        return UNUSUAL
    size = OUTLET_REPLY + (12 if pending.reply[7] == socks.IPV6 else 0)
    if pending.reply_size < size:
        return UNUSUAL if outlet.closing else NOT_YET
    if pending.reply[7] == socks.NAME:
        return UNUSUAL
    outlet.count = pending.reply_size - size
    return UNDERSTOOD if hold(outlet, <char*>pending.reply + size, outlet.count) else UNUSUAL
