# cython: language_level=3
# distutils: define_macros=_GNU_SOURCE=1
"""Reads a UDP socket in batches and sends the replies that are ready, without the GIL.

It runs on the event loop's thread, so no reply leaves once the table has been cleared.
"""

from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memcmp, memcpy, memset

from turnout.ext.replies cimport (
    MAX_MESSAGE, SENDER_SIZE, ReadyReplies, Reply, hash_of, write_sender
)


cdef extern from "<sys/socket.h>" nogil:
    enum:
        AF_INET, AF_INET6, MSG_DONTWAIT

    struct iovec:
        void* iov_base
        size_t iov_len

    struct msghdr:
        void* msg_name
        unsigned int msg_namelen
        iovec* msg_iov
        size_t msg_iovlen
        void* msg_control
        size_t msg_controllen

    struct mmsghdr:
        msghdr msg_hdr
        unsigned int msg_len

    struct cmsghdr:
        size_t cmsg_len
        int cmsg_level
        int cmsg_type

    cmsghdr* CMSG_FIRSTHDR(msghdr*)
    uint8_t* CMSG_DATA(cmsghdr*)
    size_t CMSG_LEN(size_t)
    int recvmmsg(int, mmsghdr*, unsigned int, int, void*)
    int sendmmsg(int, mmsghdr*, unsigned int, int)


cdef extern from "<arpa/inet.h>" nogil:
    enum:
        IPPROTO_IP, INET6_ADDRSTRLEN

    struct in_addr:
        uint32_t s_addr

    struct in6_addr:
        uint8_t s6_addr[16]

    struct sockaddr_in:
        uint16_t sin_family
        uint16_t sin_port
        in_addr sin_addr

    struct sockaddr_in6:
        uint16_t sin6_port
        uint32_t sin6_flowinfo
        in6_addr sin6_addr
        uint32_t sin6_scope_id

    struct in_pktinfo:
        int ipi_ifindex
        in_addr ipi_spec_dst
        in_addr ipi_addr

    struct in6_pktinfo:
        in6_addr ipi6_addr
        int ipi6_ifindex

    uint16_t ntohs(uint16_t)
    uint32_t ntohl(uint32_t)
    const char* inet_ntop(int, const void*, char*, unsigned int)


cdef enum:
    BATCH = 32
    BATCHES_PER_TURN = 2  # then the loop's other work has its turn
    MAX_SENDERS = 1024


cdef union Peer:
    sockaddr_in v4
    sockaddr_in6 v6


cdef struct Datagram:
    Peer peer
    iovec span
    size_t control[8]  # aligned, with room for the one destination record that the socket gives
    Reply* reply  # that answered it
    uint8_t message[MAX_MESSAGE]


cdef struct Admission:
    uint8_t sender[SENDER_SIZE]
    long long second


cdef class BatchReader:
    cdef int socket
    cdef ReadyReplies replies
    cdef Datagram datagrams[BATCH]
    cdef mmsghdr received[BATCH]
    cdef mmsghdr outgoing[BATCH]
    cdef Admission admissions[MAX_SENDERS]

    def __cinit__(self, int socket, ReadyReplies replies not None):
        self.socket, self.replies = socket, replies
        self.forget_senders()

    def admit(self, bytes address not None, long long second):
        """Lets a sender have ready replies during this second."""
        cdef Admission admission
        write_sender(address, admission.sender)
        admission.second = second
        self.admission_of(admission.sender)[0] = admission

    def forget_senders(self):
        cdef int index
        for index in range(MAX_SENDERS):
            self.admissions[index].second = -1

    def serve(self, double now, long long second):
        """Returns the queries left unanswered: the message, ancillary data and peer of each."""
        cdef int count, index
        cdef Reply* reply
        misses, repeats = [], []
        for _ in range(BATCHES_PER_TURN):
            with nogil:
                count = self.receive()
                self.send(self.answer(count, now, second))
            for index in range(count):
                reply = self.datagrams[index].reply
                if reply == NULL:
                    misses.append(self.unanswered(index))
                elif <object>reply.on_repeat is not None:
                    repeats.append(<object>reply.on_repeat)
            if count < BATCH:
                break
        for on_repeat in repeats:
            on_repeat()
        return misses

    cdef Admission* admission_of(self, const uint8_t* sender) noexcept nogil:
        return &self.admissions[hash_of(sender, SENDER_SIZE) & (MAX_SENDERS - 1)]

    cdef int receive(self) noexcept nogil:
        cdef Datagram* datagram
        cdef msghdr* header
        cdef int index
        for index in range(BATCH):
            datagram, header = &self.datagrams[index], &self.received[index].msg_hdr
            datagram.span.iov_base, datagram.span.iov_len = &datagram.message[0], MAX_MESSAGE
            header.msg_name, header.msg_namelen = &datagram.peer, sizeof(Peer)
            header.msg_iov, header.msg_iovlen = &datagram.span, 1
            header.msg_control = &datagram.control[0]
            header.msg_controllen = sizeof(datagram.control)
        return recvmmsg(self.socket, self.received, BATCH, MSG_DONTWAIT, NULL)

    cdef int answer(self, int count, double now, long long second) noexcept nogil:
        """Queues the replies that are ready, and returns how many."""
        cdef uint8_t sender[SENDER_SIZE]
        cdef Datagram* datagram
        cdef Admission* admission
        cdef int index, queued = 0
        for index in range(count):
            datagram = &self.datagrams[index]
            datagram.reply = NULL
            read_sender(&datagram.peer, sender)
            admission = self.admission_of(sender)
            if admission.second != second or memcmp(admission.sender, sender, SENDER_SIZE):
                continue
            datagram.reply = self.replies.answer_in_place(
                sender, datagram.message, self.received[index].msg_len, now
            )
            if datagram.reply:
                datagram.span.iov_len = datagram.reply.size
                reply_from_destination(&self.received[index].msg_hdr)
                self.outgoing[queued] = self.received[index]
                queued += 1
        return queued

    cdef void send(self, int count) noexcept nogil:
        cdef int done = 0, sent
        while done < count:
            sent = sendmmsg(self.socket, &self.outgoing[done], count - done, MSG_DONTWAIT)
            done += max(sent, 1)  # a reply that fails is skipped: its client asks again

    cdef tuple unanswered(self, int index):
        cdef Datagram* datagram = &self.datagrams[index]
        cdef cmsghdr* record = CMSG_FIRSTHDR(&self.received[index].msg_hdr)
        ancillary = []
        if record:
            info = CMSG_DATA(record)[:record.cmsg_len - CMSG_LEN(0)]
            ancillary.append((record.cmsg_level, record.cmsg_type, info))
        message = (&datagram.message[0])[:self.received[index].msg_len]
        return message, ancillary, peer_tuple(&datagram.peer)


cdef void read_sender(const Peer* peer, uint8_t* sender) noexcept nogil:
    if peer.v4.sin_family == AF_INET:
        memset(sender, 0, 10)
        memset(sender + 10, 0xFF, 2)
        memcpy(sender + 12, &peer.v4.sin_addr, 4)
    else:
        memcpy(sender, &peer.v6.sin6_addr, SENDER_SIZE)


cdef void reply_from_destination(msghdr* header) noexcept nogil:
    """Turns a query's destination into its reply's source, and leaves the interface to routing."""
    cdef cmsghdr* record = CMSG_FIRSTHDR(header)
    cdef in_pktinfo* v4
    cdef in6_pktinfo* v6
    if record == NULL:
        return
    if record.cmsg_level == IPPROTO_IP:
        v4 = <in_pktinfo*>CMSG_DATA(record)
        v4.ipi_ifindex, v4.ipi_spec_dst = 0, v4.ipi_addr
    else:
        v6 = <in6_pktinfo*>CMSG_DATA(record)
        if memcmp(&v6.ipi6_addr, b"\xfe\x80", 2):  # a link-local address needs its link
            v6.ipi6_ifindex = 0


cdef tuple peer_tuple(const Peer* peer):
    """As the socket module writes it."""
    cdef char text[INET6_ADDRSTRLEN]
    if peer.v4.sin_family == AF_INET:
        inet_ntop(AF_INET, &peer.v4.sin_addr, text, sizeof(text))
        return text.decode("ascii"), ntohs(peer.v4.sin_port)
    inet_ntop(AF_INET6, &peer.v6.sin6_addr, text, sizeof(text))
    flow = ntohl(peer.v6.sin6_flowinfo)
    return text.decode("ascii"), ntohs(peer.v6.sin6_port), flow, peer.v6.sin6_scope_id
