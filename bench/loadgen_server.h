/* The load generator's server: one epoll loop for TCP, UDP and DNS. */
#pragma once
#include "loadgen_common.h"

enum { LISTENER, CONNECTION, ECHO, RESOLVER };

/* The root's, with an hour's TTL. Without one, a reply that has no record may not be cached. */
static const char SOA[] = "\0\0\6\0\1\0\0\x0e\x10\0\x16\0\0"
                          "\0\0\0\1\0\0\x0e\x10\0\0\x0e\x10\0\0\x0e\x10\0\0\x0e\x10";
enum { SOA_SIZE = sizeof SOA - 1 };

static size_t answer_query(uint8_t *packet, size_t size, struct in_addr asker) {
    size_t end = skip_name(packet, size, 12) + 4;
    if (end > size || end + SOA_SIZE > PACKET || memmem(packet, end, "\4hang", 5)) return 0;
    memcpy(packet + 2, "\x81\x80\0\1\0\0\0\0\0\0", 10);
    if (memcmp(packet + end - 4, "\0\1", 2)) {
        packet[9] = 1;
        memcpy(packet + end, SOA, SOA_SIZE);
        return end + SOA_SIZE;
    }
    packet[7] = 1;
    memcpy(packet + end, "\xc0\x0c\0\1\0\1\0\0\x0e\x10\0\4", 12);
    int own = memmem(packet, end, "\4site", 5) != NULL;
    memcpy(packet + end + 12, own ? &option.target.sin_addr : &asker, 4);
    return end + 16;
}
static void answer_datagrams(int fd, int kind) {
    int count = receive_batch(fd), replies = 0;
    for (int i = 0; i < count; i++) {
        size_t size = messages[i].msg_len;
        if (kind == RESOLVER) size = answer_query(packets[i], size, senders[i].sin_addr);
        else memcpy(packets[i] + TAG_SIZE, &senders[i].sin_addr, 4);
        vectors[i].iov_len = size;
        if (size) messages[replies++] = messages[i];
    }
    if (replies) sendmmsg(fd, messages, replies, 0);
}
/* A thread for each download, so that it does not delay the small exchanges. */
static void *stream(void *argument) {
    int fd = (intptr_t)argument;
    fcntl(fd, F_SETFL, 0);
    while (send(fd, chunk, CHUNK, 0) > 0) {}
    close(fd);
    return NULL;
}
static void answer_connection(int poller, int fd, uint32_t source) {
    char request[4096], reply[REPLY_SIZE] = TAG;
    ssize_t size = recv(fd, request, sizeof request, 0);
    if (size == 0 || (size < 0 && errno != EAGAIN)) close(fd);
    char *tag = size > 0 ? memmem(request, size - 1, TAG, TAG_SIZE) : NULL;
    if (!tag) return;
    memcpy(reply + TAG_SIZE, &source, 4);
    send(fd, reply, REPLY_SIZE, 0);
    if (tag[TAG_SIZE] == 'C') close(fd);
    if (tag[TAG_SIZE] != 'B') return;
    pthread_t thread;
    epoll_ctl(poller, EPOLL_CTL_DEL, fd, NULL);
    if (pthread_create(&thread, NULL, stream, (void *)(intptr_t)fd)) close(fd);
    else pthread_detach(thread);
}
static uint64_t pack(int fd, int kind, uint32_t source) {
    return (uint64_t)source << 32 | fd << 2 | kind;
}
static void serve(char **ports) {
    int poller = must(epoll_create1(0), "epoll");
    for (; *ports && **ports != '-'; ports++) {
        struct sockaddr_in address = option.target;
        address.sin_port = htons(atoi(*ports));
        int tcp = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
        int udp = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
        enable(tcp, SOL_SOCKET, SO_REUSEADDR);
        enable(tcp, IPPROTO_TCP, TCP_NODELAY);
        must(bind(tcp, (void *)&address, sizeof address), "bind");
        must(bind(udp, (void *)&address, sizeof address), "bind");
        must(listen(tcp, 4096), "listen");
        watch(poller, tcp, EPOLLIN, pack(tcp, LISTENER, 0));
        watch(poller, udp, EPOLLIN, pack(udp, atoi(*ports) == 53 ? RESOLVER : ECHO, 0));
    }
    puts("ready");
    fflush(stdout);
    struct epoll_event events[BATCH];
    for (double end = now() + option.seconds; now() < end;) {
        int count = epoll_wait(poller, events, BATCH, 500);
        for (int i = 0; i < count; i++) {
            uint64_t data = events[i].data.u64;
            int fd = (uint32_t)data >> 2, kind = data & 3;
            if (kind == CONNECTION) answer_connection(poller, fd, data >> 32);
            else if (kind != LISTENER) answer_datagrams(fd, kind);
            else {
                struct sockaddr_in peer;
                int client = accept4(fd, (void *)&peer, &(socklen_t){sizeof peer}, SOCK_NONBLOCK);
                if (client >= 0)
                    watch(poller, client, EPOLLIN, pack(client, CONNECTION, peer.sin_addr.s_addr));
            }
        }
    }
}
