# Where a redirected connection was going, asked of conntrack. SO_ORIGINAL_DST would not do, since
# NAT also moves the source port when two flows share one. Inline, so that any layer can use it.

from libc.stdint cimport uint8_t, uint16_t, uint32_t

cdef extern from *:
    """
    #include <arpa/inet.h>
    #include <linux/netfilter/nf_conntrack_common.h>
    #include <linux/netfilter/nfnetlink.h>
    #include <linux/netfilter/nfnetlink_conntrack.h>
    #include <linux/netlink.h>
    #include <string.h>
    #include <sys/socket.h>
    """
    enum:
        AF_INET
        AF_INET6
        IPPROTO_TCP
        MSG_DONTWAIT
        NLA_F_NESTED
        NLM_F_REQUEST
        NFNL_SUBSYS_CTNETLINK
        IPCTNL_MSG_CT_NEW
        IPCTNL_MSG_CT_GET
        IPS_DST_NAT
        CTA_TUPLE_ORIG
        CTA_TUPLE_IP
        CTA_TUPLE_PROTO
        CTA_IP_V4_SRC
        CTA_IP_V6_SRC
        CTA_PROTO_NUM
        CTA_PROTO_SRC_PORT
        CTA_PROTO_DST_PORT
        CTA_STATUS
        CTA_MARK

    struct nlmsghdr:
        uint32_t nlmsg_len
        uint16_t nlmsg_type
        uint16_t nlmsg_flags

    struct nlattr:
        uint16_t nla_len
        uint16_t nla_type

    uint16_t _htons "htons"(uint16_t value) nogil
    uint32_t _ntohl "ntohl"(uint32_t value) nogil
    void* _copy "memcpy"(void* target, const void* source, size_t size) nogil
    void* _fill "memset"(void* target, int byte, size_t size) nogil
    Py_ssize_t _send "send"(int descriptor, const void* data, size_t size, int flags) nogil
    Py_ssize_t _recv "recv"(int descriptor, void* data, size_t size, int flags) nogil

cdef enum:
    _HEADERS = 20  # netlink's and netfilter's

ctypedef struct Ends:
    int address_size  # 4 or 16
    uint8_t source[16]
    uint8_t destination[16]
    uint16_t source_port
    uint16_t destination_port

ctypedef struct _Span:
    const uint8_t* data
    Py_ssize_t size


cdef inline int _put(
    uint8_t* message, int at, int kind, const void* value, int size
) noexcept nogil:
    """With no value, it opens a nest whose contents take `size` bytes."""
    (<nlattr*>(message + at)).nla_len = 4 + size
    (<nlattr*>(message + at)).nla_type = kind if value else kind | NLA_F_NESTED
    if value == NULL:
        return at + 4
    _copy(message + at + 4, value, size)
    return at + 4 + ((size + 3) & ~3)


cdef inline _Span _child(_Span parent, int kind) noexcept nogil:
    """Empty if there is none."""
    cdef Py_ssize_t at = 0
    cdef const nlattr* each
    while at + 4 <= parent.size:
        each = <const nlattr*>(parent.data + at)
        if each.nla_len < 4 or at + each.nla_len > parent.size:
            break
        if each.nla_type & ~NLA_F_NESTED == kind:
            return _Span(parent.data + at + 4, each.nla_len - 4)
        at += (each.nla_len + 3) & ~3
    return _Span(NULL, 0)


cdef inline bint _take(_Span parent, int kind, void* value, int size) noexcept nogil:
    cdef _Span found = _child(parent, kind)
    if found.size == size:
        _copy(value, found.data, size)
    return found.size == size


cdef inline bint find_origin(
    int netlink, const Ends* accepted, Ends* origin, uint32_t* mark
) noexcept nogil:
    """`accepted` runs from the peer to the listener. False unless the connection was redirected.

    `netlink` is a NETLINK_NETFILTER socket that no other thread uses.
    """
    cdef uint32_t[256] words
    cdef uint8_t* message = <uint8_t*>words
    cdef nlmsghdr* header = <nlmsghdr*>words
    cdef int size = accepted.address_size
    cdef int first = CTA_IP_V4_SRC if size == 4 else CTA_IP_V6_SRC
    cdef uint8_t protocol = IPPROTO_TCP
    cdef uint16_t listener_port = _htons(accepted.destination_port)
    cdef uint16_t peer_port = _htons(accepted.source_port)
    cdef uint32_t status = 0
    _fill(message, 0, 128)
    # Conntrack finds a connection by either direction, and only the reply's is known here.
    cdef int at = _put(message, _HEADERS, CTA_TUPLE_ORIG, NULL, 40 + 2 * size)
    at = _put(message, at, CTA_TUPLE_IP, NULL, 8 + 2 * size)
    at = _put(message, at, first, accepted.destination, size)
    at = _put(message, at, first + 1, accepted.source, size)
    at = _put(message, at, CTA_TUPLE_PROTO, NULL, 24)
    at = _put(message, at, CTA_PROTO_NUM, &protocol, 1)
    at = _put(message, at, CTA_PROTO_SRC_PORT, &listener_port, 2)
    header.nlmsg_len = _put(message, at, CTA_PROTO_DST_PORT, &peer_port, 2)
    header.nlmsg_type = NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_GET
    header.nlmsg_flags = NLM_F_REQUEST
    message[16] = AF_INET if size == 4 else AF_INET6
    if _send(netlink, message, header.nlmsg_len, 0) < 0:
        return False
    # The kernel answers within the send, with one message: the connection or an error.
    cdef Py_ssize_t length = _recv(netlink, message, sizeof(words), MSG_DONTWAIT)
    if length < _HEADERS or header.nlmsg_type != NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_NEW:
        return False
    cdef _Span fields = _Span(message + _HEADERS, length - _HEADERS)
    cdef _Span addresses = _child(_child(fields, CTA_TUPLE_ORIG), CTA_TUPLE_IP)
    cdef _Span ports = _child(_child(fields, CTA_TUPLE_ORIG), CTA_TUPLE_PROTO)
    if not (
        _take(fields, CTA_STATUS, &status, 4)
        and _ntohl(status) & IPS_DST_NAT
        and _take(fields, CTA_MARK, mark, 4)
        and _take(addresses, first, origin.source, size)
        and _take(addresses, first + 1, origin.destination, size)
        and _take(ports, CTA_PROTO_SRC_PORT, &origin.source_port, 2)
        and _take(ports, CTA_PROTO_DST_PORT, &origin.destination_port, 2)
    ):
        return False
    mark[0], origin.address_size = _ntohl(mark[0]), size
    origin.source_port = _htons(origin.source_port)
    origin.destination_port = _htons(origin.destination_port)
    return True
