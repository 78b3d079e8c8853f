/* The benchmarks' load generator, for Linux and IPv4.  cc -O2 -pthread -o loadgen loadgen.c
 *
 *   loadgen serve ADDRESS PORT...   TCP and UDP on each port, DNS on 53; prints "ready"
 *   loadgen rate  ADDRESS:PORT      connect, one small exchange, close, again
 *   loadgen bulk  ADDRESS:PORT      download as fast as possible
 *   loadgen hold  ADDRESS:PORT      open --count connections, report, then keep them idle until
 *                                   stdin ends; a second report says how many were dropped
 *   loadgen udp   ADDRESS:PORT      small datagrams, echoed
 *   loadgen dns   ADDRESS:PORT      A queries for h0.NAME, h1.NAME... (--count names, in turn)
 *
 *   --seconds S         how long (1; serve: 600)
 *   --parallel N        connections, streams, datagrams or queries in flight (16)
 *   --count N           rate: stop after N connections; hold and dns: see above
 *   --pause MICROS      rate: sleep after each connection (for --parallel 1)
 *   --socks ADDR:PORT   go through this SOCKS5 proxy
 *   --name NAME         the name for SOCKS5 to reach, or the one in the first message
 *   --first tls|http    open with a ClientHello or a request
 *   --source ADDRESS    send from this address
 *   --expect ADDRESS    the source that the server must have seen, or the answer to a query
 *
 * Every reply carries the source address that the server saw, which tells the route. The DNS
 * server likewise answers with the asker's address; for a name with the label "site" it gives its
 * own, and for one with the label "hang" it stays silent.
 * Clients print one line of JSON. To keep TIME_WAIT from using up the ports, run both ends in
 * network namespaces with net.ipv4.tcp_max_tw_buckets=0.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define TAG "loadgen-" /* followed by E to get one reply, or B to get a stream after it */
enum { TAG_SIZE = 8, REPLY_SIZE = TAG_SIZE + 4, DATAGRAM = 64, PACKET = 512, BATCH = 64,
       CHUNK = 1 << 18, MAX_PARALLEL = 256, MAX_NAME = 200, MAX_SAMPLES = 1 << 22 };
static const double CONNECTION_TIMEOUT = 2, DATAGRAM_TIMEOUT = 0.25;

static struct {
    struct sockaddr_in target, socks, source;
    struct in_addr expect;
    const char *name, *first;
    double seconds;
    int parallel, count, pause;
} option = {.parallel = 16, .first = ""};

static struct { long ok, failed, misrouted, bytes; struct in_addr seen; int error; } tally;
static float samples[MAX_SAMPLES];
static char chunk[CHUNK];

static void die(const char *what, const char *why) {
    fprintf(stderr, "loadgen: %s: %s\n", what, why);
    exit(2);
}
static int must(int result, const char *what) {
    if (result < 0) die(what, strerror(errno));
    return result;
}
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}
static struct sockaddr_in endpoint(const char *text) {
    char host[32] = "";
    struct sockaddr_in address = {.sin_family = AF_INET};
    sscanf(text, "%31[^:]:%hu", host, &address.sin_port);
    if (!inet_pton(AF_INET, host, &address.sin_addr)) die(text, "not an IPv4 address");
    address.sin_port = htons(address.sin_port);
    return address;
}
static void enable(int fd, int level, int name) {
    setsockopt(fd, level, name, &(int){1}, sizeof(int));
}
static void watch(int poller, int fd, uint32_t events, uint64_t data) {
    struct epoll_event event = {events, {.u64 = data}};
    must(epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
}
static int client_socket(int type) {
    int fd = must(socket(AF_INET, type | SOCK_NONBLOCK, 0), "socket");
    if (option.source.sin_family) {
        enable(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT);
        must(bind(fd, (void *)&option.source, sizeof option.source), "bind");
    }
    return fd;
}

/* Counting */

static void fail(int error) {
    tally.failed++;
    tally.error = error;
}
static void succeed(const void *seen, double began) {
    struct in_addr address;
    memcpy(&address, seen, 4);
    int wrong = option.expect.s_addr && address.s_addr != option.expect.s_addr;
    if (wrong || !tally.misrouted) tally.seen = address;
    if (wrong) tally.misrouted++;
    else samples[tally.ok++ % MAX_SAMPLES] = (now() - began) * 1e6;
}
static int ascending(const void *a, const void *b) {
    return (*(float *)a > *(float *)b) - (*(float *)a < *(float *)b);
}
static void report(double seconds) {
    long count = tally.ok < MAX_SAMPLES ? tally.ok : MAX_SAMPLES;
    qsort(samples, count, sizeof *samples, ascending);
    printf("{\"ok\": %ld, \"failed\": %ld, \"misrouted\": %ld, \"bytes\": %ld, \"seconds\": %.6f, "
           "\"per_second\": %.1f, \"gbit\": %.3f, \"p50_us\": %.1f, \"p99_us\": %.1f, "
           "\"seen\": \"%s\", \"error\": \"%s\"}\n",
           tally.ok, tally.failed, tally.misrouted, tally.bytes, seconds, tally.ok / seconds,
           tally.bytes * 8e-9 / seconds, samples[count / 2], samples[count * 99 / 100],
           inet_ntoa(tally.seen), tally.failed ? strerror(tally.error) : "");
    fflush(stdout);
}

/* Datagrams, many to a system call */

static struct mmsghdr messages[BATCH];
static struct iovec vectors[BATCH];
static struct sockaddr_in senders[BATCH];
static uint8_t packets[BATCH][PACKET];

static void prepare(int index, size_t size, int addressed) {
    vectors[index] = (struct iovec){packets[index], size};
    messages[index].msg_hdr = (struct msghdr){
        .msg_name = addressed ? &senders[index] : NULL,
        .msg_namelen = addressed ? sizeof *senders : 0,
        .msg_iov = &vectors[index], .msg_iovlen = 1};
}
static int receive_batch(int fd) {
    for (int i = 0; i < BATCH; i++) prepare(i, PACKET, 1);
    return recvmmsg(fd, messages, BATCH, MSG_DONTWAIT, NULL);
}
/* The offset after a DNS name, which is past `size` if the name is cut short. */
static size_t skip_name(const uint8_t *packet, size_t size, size_t at) {
    while (at < size && packet[at] && packet[at] < 0xc0) at += packet[at] + 1;
    return at + (at < size && packet[at] ? 2 : 1);
}

/* The server */

enum { LISTENER, CONNECTION, ECHO, RESOLVER };

static size_t answer_query(uint8_t *packet, size_t size, struct in_addr asker) {
    size_t end = skip_name(packet, size, 12) + 4;
    if (end > size || end + 16 > PACKET || memmem(packet, end, "\4hang", 5)) return 0;
    memcpy(packet + 2, "\x81\x80\0\1\0\0\0\0\0\0", 10);
    if (memcmp(packet + end - 4, "\0\1", 2)) return end;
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

/* TCP clients */

enum mode { RATE, BULK, HOLD };
enum step { CONNECTING, GREETED, REQUESTED, ASKED, STREAMING };
struct client { int fd, have; enum step step; double began; uint8_t input[32]; };
struct message { uint8_t bytes[1024]; size_t size; };
static struct message opening, socks_request;

static void add(struct message *message, const void *bytes, size_t size) {
    memcpy(message->bytes + message->size, bytes, size);
    message->size += size;
}
static void add16(struct message *message, int value) {
    add(message, &(uint16_t){htons(value)}, 2);
}
#define ADD(message, literal) add(message, literal, sizeof literal - 1)

static void compose(enum mode mode) {
    const char *name = option.name ? option.name : "";
    int length = strlen(name);
    char tag[32] = TAG;
    tag[TAG_SIZE] = mode == BULK ? 'B' : 'E';
    if (!strcmp(option.first, "tls")) {
        /* The usual 517 bytes, with the tag for its random field. */
        ADD(&opening, "\x16\3\1\2\0\1\0\1\xfc\3\3");
        add(&opening, tag, 32);
        ADD(&opening, "\0\0\4\x13\1\xc0\x2f\1\0");
        add16(&opening, 517 - opening.size - 2);
        ADD(&opening, "\0\x2b\0\5\4\3\4\3\3\0\0"); /* versions, then the server's name */
        add16(&opening, length + 5);
        add16(&opening, length + 3);
        ADD(&opening, "\0");
        add16(&opening, length);
        add(&opening, name, length);
        ADD(&opening, "\0\x15"); /* padding */
        add16(&opening, 517 - opening.size - 2);
        opening.size = 517;
    } else if (!strcmp(option.first, "http")) {
        opening.size = sprintf((char *)opening.bytes, "GET /%s HTTP/1.1\r\nHost: %s\r\n\r\n", tag,
                               name);
    } else add(&opening, tag, sizeof tag);

    if (length && !*option.first) {
        add(&socks_request, (uint8_t[]){5, 1, 0, 3, length}, 5);
        add(&socks_request, name, length);
    } else {
        ADD(&socks_request, "\5\1\0\1");
        add(&socks_request, &option.target.sin_addr, 4);
    }
    add(&socks_request, &option.target.sin_port, 2);
}
static int say(struct client *client, const void *bytes, size_t size, enum step next) {
    if (send(client->fd, bytes, size, 0) < 0) return errno == EAGAIN ? 0 : -1;
    client->step = next;
    client->have = 0;
    return 0;
}
/* Returns 1 once the server has replied, 0 to wait, and -1 with errno set on a failure. */
static int advance(struct client *client) {
    if (client->step == CONNECTING)
        return option.socks.sin_family ? say(client, "\5\1\0", 3, GREETED)
                                       : say(client, opening.bytes, opening.size, ASKED);
    uint8_t *input = client->input;
    for (;;) {
        int wanted = client->step == GREETED ? 2 : client->step == ASKED ? REPLY_SIZE
                   : client->have >= 4 && input[3] == 4 ? 22 : 10;
        if (client->have == wanted) break;
        ssize_t size = recv(client->fd, input + client->have, wanted - client->have, 0);
        if (size == 0) errno = ECONNRESET;
        if (size <= 0) return errno == EAGAIN ? 0 : -1;
        client->have += size;
    }
    errno = client->step == ASKED ? EBADMSG : ECONNREFUSED;
    if (client->step == ASKED) return memcmp(input, TAG, TAG_SIZE) ? -1 : 1;
    if (input[0] != 5 || input[1] != 0) return -1;
    return client->step == GREETED ? say(client, socks_request.bytes, socks_request.size, REQUESTED)
                                   : say(client, opening.bytes, opening.size, ASKED);
}
static void hang_up(struct client *client, int error) {
    if (error) fail(error);
    close(client->fd);
    client->fd = 0;
}
static void dial(int poller, struct client *client) {
    struct sockaddr_in *peer = option.socks.sin_family ? &option.socks : &option.target;
    *client = (struct client){.fd = client_socket(SOCK_STREAM), .began = now()};
    if (connect(client->fd, (void *)peer, sizeof *peer) < 0 && errno != EINPROGRESS)
        hang_up(client, errno);
    else watch(poller, client->fd, EPOLLIN | EPOLLOUT | EPOLLET, (uintptr_t)client);
}
static void download(struct client *client) {
    ssize_t size = recv(client->fd, chunk, CHUNK, MSG_TRUNC); /* discards without copying */
    if (size > 0) tally.bytes += size;
    else if (size == 0 || errno != EAGAIN) hang_up(client, size ? errno : ECONNRESET);
}
static void run_connections(enum mode mode) {
    static struct client clients[MAX_PARALLEL];
    struct epoll_event events[BATCH];
    int poller = must(epoll_create1(0), "epoll"), held = must(epoll_create1(0), "epoll");
    long left = mode == BULK ? option.parallel : option.count ? option.count : INT32_MAX;
    compose(mode);
    double began = now(), last = began, end = began + option.seconds;
    for (;;) {
        /* Once time is up, the exchanges under way finish, so that a stuck one counts as failed. */
        int waiting = 0;
        double time = now();
        for (struct client *client = clients; client < clients + option.parallel; client++) {
            if (!client->fd && left > 0 && time < end) left--, dial(poller, client);
            if (!client->fd) continue;
            if (client->step == STREAMING && time >= end) hang_up(client, 0);
            else if (client->step != STREAMING && time > client->began + CONNECTION_TIMEOUT)
                hang_up(client, ETIMEDOUT);
            else waiting++;
        }
        if (time < end || last < end) last = time;
        if (!waiting && (!left || time >= end)) break;
        int count = epoll_wait(poller, events, BATCH, waiting ? 10 : 0);
        for (int i = 0; i < count; i++) {
            struct client *client = events[i].data.ptr;
            if (client->step == STREAMING) {
                download(client);
                continue;
            }
            int state = advance(client);
            if (state < 0) hang_up(client, errno);
            if (state <= 0) continue;
            succeed(client->input + TAG_SIZE, client->began);
            if (mode == BULK) {
                client->step = STREAMING;
                events[i].events = EPOLLIN;
                epoll_ctl(poller, EPOLL_CTL_MOD, client->fd, &events[i]);
            } else if (mode == HOLD) {
                epoll_ctl(poller, EPOLL_CTL_DEL, client->fd, NULL);
                watch(held, client->fd, EPOLLRDHUP | EPOLLONESHOT, 0);
                client->fd = 0;
            } else hang_up(client, 0);
            if (option.pause) usleep(option.pause);
        }
    }
    report(last - began);
    if (mode != HOLD) return;
    poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 60 * 1000);
    while (epoll_wait(held, events, 1, 0) > 0) tally.ok--, fail(ECONNRESET);
    report(last - began);
}

/* UDP and DNS clients. A request starts with its slot and that slot's serial number. */

struct slot { double sent; uint8_t serial, request[PACKET]; size_t size; };

static size_t write_query(uint8_t *packet, int number) {
    memcpy(packet + 2, "\1\0\0\1\0\0\0\0\0\0", 10);
    size_t end = 12 + sprintf((char *)packet + 12, ".h%d.%s", number, option.name);
    for (size_t at = end, length = 0; at-- > 12; length++)
        if (packet[at] == '.') packet[at] = length, length = -1;
    memcpy(packet + end, "\0\0\1\0\1", 5);
    return end + 5;
}
/* The address in a successful answer to this very question, or NULL. */
static const uint8_t *answered(const uint8_t *packet, size_t size, const struct slot *slot) {
    if (size < slot->size || !(packet[2] & 0x80) || packet[3] & 15 || !packet[7]) return NULL;
    if (memcmp(packet + 12, slot->request + 12, slot->size - 12)) return NULL;
    size_t at = skip_name(packet, size, slot->size);
    return at + 14 <= size && !memcmp(packet + at, "\0\1\0\1", 4) ? packet + at + 10 : NULL;
}
static void run_datagrams(int dns) {
    static struct slot slots[MAX_PARALLEL];
    int fd = client_socket(SOCK_DGRAM), names = option.count ? option.count : 1;
    must(connect(fd, (void *)&option.target, sizeof option.target), "connect");
    double began = now(), end = began + option.seconds;
    for (long asked = 0;;) {
        int waiting = 0, count = 0;
        double time = now();
        for (int i = 0; i < option.parallel; i++) {
            struct slot *slot = &slots[i];
            if (slot->sent && time > slot->sent + DATAGRAM_TIMEOUT) slot->sent = 0, fail(ETIMEDOUT);
            if (!slot->sent && time < end && count < BATCH) {
                slot->sent = time;
                slot->request[0] = i;
                slot->request[1] = ++slot->serial;
                slot->size = dns ? write_query(slot->request, asked++ % names) : DATAGRAM;
                memcpy(packets[count], slot->request, slot->size);
                prepare(count++, slot->size, 0);
            }
            waiting += slot->sent > 0;
        }
        if (!waiting) break;
        if (count) sendmmsg(fd, messages, count, 0);
        poll(&(struct pollfd){fd, POLLIN, 0}, 1, 10);
        count = receive_batch(fd);
        for (int i = 0; i < count; i++) {
            uint8_t *packet = packets[i];
            size_t size = messages[i].msg_len;
            struct slot *slot = &slots[packet[0]];
            if (size < 2 || !slot->sent || packet[1] != slot->serial) continue;
            const uint8_t *address = dns ? answered(packet, size, slot)
                                   : size == DATAGRAM ? packet + TAG_SIZE : NULL;
            if (address) succeed(address, slot->sent);
            else fail(EBADMSG);
            tally.bytes += size;
            slot->sent = 0;
        }
    }
    report(option.seconds);
}

static void read_options(char **words) {
    for (; *words; words += 2) {
        const char *key = words[0], *value = words[1];
        if (!value) die(key, "needs a value");
        if (!strcmp(key, "--seconds")) option.seconds = atof(value);
        else if (!strcmp(key, "--parallel")) option.parallel = atoi(value);
        else if (!strcmp(key, "--count")) option.count = atoi(value);
        else if (!strcmp(key, "--pause")) option.pause = atoi(value);
        else if (!strcmp(key, "--socks")) option.socks = endpoint(value);
        else if (!strcmp(key, "--source")) option.source = endpoint(value);
        else if (!strcmp(key, "--expect")) option.expect = endpoint(value).sin_addr;
        else if (!strcmp(key, "--name")) option.name = value;
        else if (!strcmp(key, "--first")) option.first = value;
        else die(key, "unknown option");
    }
    if (!(option.seconds > 0)) die("--seconds", "must be above 0");
    if (option.parallel < 1 || option.parallel > MAX_PARALLEL) die("--parallel", "out of range");
    if (option.name && strlen(option.name) > MAX_NAME) die("--name", "too long");
}
int main(int argc, char **argv) {
    if (argc < 3) die("usage", "loadgen serve|rate|bulk|hold|udp|dns ADDRESS[:PORT] [OPTION...]");
    char *command = argv[1], **options = argv + 3;
    int serving = !strcmp(command, "serve");
    while (serving && *options && **options != '-') options++;
    option.target = endpoint(argv[2]);
    option.seconds = serving ? 600 : 1;
    read_options(options);

    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    signal(SIGPIPE, SIG_IGN);

    if (serving) serve(argv + 3);
    else if (!strcmp(command, "rate")) run_connections(RATE);
    else if (!strcmp(command, "bulk")) run_connections(BULK);
    else if (!strcmp(command, "hold")) run_connections(HOLD);
    else if (!strcmp(command, "udp")) run_datagrams(0);
    else if (strcmp(command, "dns")) die(command, "unknown command");
    else if (!option.name) die(command, "needs --name");
    else run_datagrams(1);
    return 0;
}
