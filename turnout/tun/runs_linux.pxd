# Sends a run of datagrams between the same two ports in one call, which the kernel cuts up late.
# All but the last of a run have one size.

from libc.errno cimport EAGAIN, ECONNREFUSED, ECONNRESET, EINVAL, ENOBUFS, errno
from libc.stdint cimport uint8_t, uint16_t, uint64_t
from libc.string cimport memcpy, memset
from posix.uio cimport iovec, writev

from turnout.ext.packets cimport UDP, add_words, put16
from turnout.tun.frames_linux cimport NEEDS_CHECKSUM, UDP_SEGMENTATION, VirtioHeader
from turnout.tun.syscalls_linux cimport (
    AF_INET, AF_INET6, CMSG_DATA, CMSG_LEN, CMSG_SPACE, cmsghdr, htons, msghdr, sendmsg,
    sockaddr_in, sockaddr_in6,
)

cdef enum:
    MAX_RUN = 64
    MAX_PAYLOAD = 65507
    UDP_SEGMENT = 103
    HOP_LIMIT = 64

ctypedef struct Ports:  # compared and hashed as five words; IPv4 addresses are mapped
    uint8_t client[16]
    uint8_t remote[16]
    uint16_t client_port
    uint16_t remote_port
    int address_size

ctypedef struct Run:
    Ports ports
    int count
    size_t size
    iovec parts[MAX_RUN + 1]  # the first is left for headers


cdef inline bint fits(const Run* run, size_t size) noexcept nogil:
    return run.count == 0 or (
        run.count < MAX_RUN
        and 0 < size <= run.parts[1].iov_len == run.parts[run.count].iov_len
        and run.size + size <= MAX_PAYLOAD
    )


cdef inline void extend(Run* run, void* payload, size_t size) noexcept nogil:
    run.count += 1
    run.size += size
    run.parts[run.count].iov_base, run.parts[run.count].iov_len = payload, size


cdef inline bint _send_each(
    int outlet, msghdr* message, iovec* parts, int count, int parts_each
) noexcept nogil:
    """False after an error that lasts. A full buffer or an ICMP error costs one datagram."""
    cdef uint64_t[4] control
    cdef cmsghdr* segment = <cmsghdr*>control
    cdef uint16_t segment_size = parts[0].iov_len + (parts[1].iov_len if parts_each > 1 else 0)
    cdef int at
    if count > 1:
        memset(control, 0, sizeof(control))
        segment.cmsg_len, segment.cmsg_level, segment.cmsg_type = CMSG_LEN(2), UDP, UDP_SEGMENT
        memcpy(CMSG_DATA(segment), &segment_size, 2)
        message.msg_control, message.msg_controllen = control, CMSG_SPACE(2)
        message.msg_iov, message.msg_iovlen = parts, count * parts_each
        if sendmsg(outlet, message, 0) >= 0:
            return True
        message.msg_control, message.msg_controllen = NULL, 0  # too big for the link, perhaps
    for at in range(count):
        message.msg_iov, message.msg_iovlen = parts + at * parts_each, parts_each
        if sendmsg(outlet, message, 0) < 0:
            if errno not in (EAGAIN, ENOBUFS, ECONNREFUSED, ECONNRESET):
                return False
    return True


cdef inline bint send_out(int outlet, Run* run) noexcept nogil:
    cdef sockaddr_in6 remote
    cdef msghdr message
    memset(&remote, 0, sizeof(remote))
    memset(&message, 0, sizeof(message))
    remote.sin6_family, remote.sin6_port = AF_INET6, htons(run.ports.remote_port)
    memcpy(remote.sin6_addr.s6_addr, run.ports.remote, 16)
    message.msg_name, message.msg_namelen = &remote, sizeof(remote)
    return _send_each(outlet, &message, &run.parts[1], run.count, 1)


cdef inline bint send_to_relay(int outlet, Run* run) noexcept nogil:
    """Puts a SOCKS5 header before each datagram."""
    cdef uint8_t[22] header
    cdef iovec[2 * MAX_RUN] parts
    cdef msghdr message
    cdef int at, size = run.ports.address_size
    memset(header, 0, 3)
    header[3] = 1 if size == 4 else 4
    memcpy(header + 4, run.ports.remote + 16 - size, size)
    put16(header + 4 + size, run.ports.remote_port)
    for at in range(run.count):
        parts[2 * at].iov_base, parts[2 * at].iov_len = header, 6 + size
        parts[2 * at + 1] = run.parts[at + 1]
    memset(&message, 0, sizeof(message))
    return _send_each(outlet, &message, parts, run.count, 2)


cdef inline int _put_headers(
    uint8_t* ip, const Ports* ports, size_t size, uint16_t identity
) noexcept nogil:
    """Writes a reply's headers over zeros, with the checksum begun. Returns the offset of UDP's."""
    cdef int address_size = ports.address_size
    cdef int ip_size = 20 if address_size == 4 else 40
    cdef uint8_t* udp = ip + ip_size
    cdef uint8_t* addresses = udp - 2 * address_size
    memcpy(addresses, ports.remote + 16 - address_size, address_size)
    memcpy(addresses + address_size, ports.client + 16 - address_size, address_size)
    if address_size == 4:
        ip[0], ip[8], ip[9] = 0x45, HOP_LIMIT, UDP
        put16(ip + 2, 28 + size)
        put16(ip + 4, identity)
        put16(ip + 10, ~add_words(0, ip, 20) & 0xFFFF)
    else:
        ip[0], ip[6], ip[7] = 0x60, UDP, HOP_LIMIT
        put16(ip + 4, 8 + size)
    put16(udp, ports.remote_port)
    put16(udp + 2, ports.client_port)
    put16(udp + 4, 8 + size)
    put16(udp + 6, add_words(UDP + 8 + size, addresses, 2 * address_size))
    return ip_size


cdef inline bint send_raw(
    int raw, const Ports* ports, const uint8_t* payload, size_t size
) noexcept nogil:
    """Sends one reply by a raw socket of the client's family. False if it needs more than that."""
    cdef uint8_t[48] headers
    cdef iovec[2] parts
    cdef sockaddr_in6 client
    cdef msghdr message
    memset(headers, 0, sizeof(headers))
    memset(&client, 0, sizeof(client))
    memset(&message, 0, sizeof(message))
    cdef uint8_t* udp = headers + _put_headers(headers, ports, size, 0)  # the kernel numbers it
    put16(udp + 6, (~add_words(add_words(0, udp, 8), payload, size) & 0xFFFF) or 0xFFFF)
    if ports.address_size == 4:
        client.sin6_family = AF_INET
        memcpy(&(<sockaddr_in*>&client).sin_addr, ports.client + 12, 4)
    else:
        client.sin6_family = AF_INET6
        memcpy(client.sin6_addr.s6_addr, ports.client, 16)
    parts[0].iov_base, parts[0].iov_len = headers, udp + 8 - headers
    parts[1].iov_base, parts[1].iov_len = <void*>payload, size
    message.msg_name, message.msg_namelen = &client, sizeof(client)
    message.msg_iov, message.msg_iovlen = parts, 2
    return sendmsg(raw, &message, 0) >= 0


cdef inline bint _write_run(
    int tun, const Ports* ports, iovec* parts, int count, size_t size, uint16_t* identity
) noexcept nogil:
    """Overwrites `parts[0]`. False if the kernel does not understand it."""
    cdef uint8_t[64] headers
    cdef VirtioHeader* virtio = <VirtioHeader*>headers
    memset(headers, 0, sizeof(headers))
    cdef int ip_size = _put_headers(&headers[sizeof(VirtioHeader)], ports, size, identity[0])
    identity[0] += count
    virtio.flags, virtio.checksum_start, virtio.checksum_offset = NEEDS_CHECKSUM, ip_size, 6
    if count > 1:
        virtio.segmentation, virtio.segment_size = UDP_SEGMENTATION, parts[1].iov_len
        virtio.header_size = ip_size + 8
    parts[0].iov_base, parts[0].iov_len = headers, sizeof(VirtioHeader) + ip_size + 8
    return writev(tun, parts, count + 1) >= 0 or errno != EINVAL


cdef inline void send_in(int tun, Run* run, uint16_t* identity) noexcept nogil:
    cdef int at
    if not _write_run(tun, &run.ports, run.parts, run.count, run.size, identity):
        for at in range(run.count):  # before Linux 6.2
            _write_run(tun, &run.ports, run.parts + at, 1, run.parts[at + 1].iov_len, identity)
