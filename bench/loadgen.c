/* The benchmarks' load generator, for Linux and IPv4.  cc -O2 -pthread -o loadgen loadgen.c
 *
 *   loadgen serve ADDRESS PORT...   TCP and UDP on each port, DNS on 53; prints "ready"
 *   loadgen rate  ADDRESS:PORT      connect, one small exchange, close, again
 *   loadgen bulk  ADDRESS:PORT      download as fast as possible
 *   loadgen hold  ADDRESS:PORT      open --count connections, report, then keep them idle until
 *                                   stdin ends; a second report says how many were dropped
 *   loadgen udp   ADDRESS:PORT      datagrams of --size bytes (64), echoed
 *   loadgen dns   ADDRESS:PORT      A queries for h0.NAME, h1.NAME... (--count names, in turn)
 *
 *   --seconds S         how long (1; serve: 600)
 *   --parallel N        connections, streams, datagrams or queries in flight (16)
 *   --count N           rate: stop after N connections; hold and dns: see above
 *   --pause MICROS      rate: sleep after each connection (for --parallel 1)
 *   --socks ADDR:PORT   go through this SOCKS5 proxy
 *   --connect ADDR:PORT go through this HTTP proxy, by CONNECT
 *   --name NAME         the name for the proxy to reach, or the one in the first message
 *   --names N           the proxy is asked for h0.NAME, h1.NAME... in turn
 *   --closer server     rate: the server closes too, once it has replied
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
#include "loadgen_common.h"
#include "loadgen_server.h"

/* TCP clients */

enum mode { RATE, BULK, HOLD };
enum step { CONNECTING, GREETED, REQUESTED, ASKED, STREAMING };
struct client { int fd, have; enum step step; double began; uint8_t input[256]; };
struct message { uint8_t bytes[1024]; size_t size; };
static struct message opening;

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
    tag[TAG_SIZE] = mode == BULK ? 'B' : option.server_closes ? 'C' : 'E';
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
}
static int say(struct client *client, const void *bytes, size_t size, enum step next) {
    if (send(client->fd, bytes, size, 0) < 0) return errno == EAGAIN ? 0 : -1;
    client->step = next;
    client->have = 0;
    return 0;
}
static int ask_proxy(struct client *client) {
    static unsigned asked;
    struct message request = {.size = 0};
    char host[MAX_NAME + 16];
    int by_name = option.name && !*option.first, port = ntohs(option.target.sin_port);
    int length = by_name && option.names ? sprintf(host, "h%u.%s", asked++ % option.names, option.name)
               : sprintf(host, "%s", by_name ? option.name : inet_ntoa(option.target.sin_addr));
    if (option.by_connect) {
        request.size = sprintf((char *)request.bytes, "CONNECT %s:%d HTTP/1.1\r\nHost: %s:%d\r\n\r\n",
                               host, port, host, port);
    } else {
        add(&request, (uint8_t[]){5, 1, 0, by_name ? 3 : 1, length}, by_name ? 5 : 4);
        add(&request, by_name ? (void *)host : &option.target.sin_addr, by_name ? length : 4);
        add16(&request, port);
    }
    return say(client, request.bytes, request.size, REQUESTED);
}
/* The site speaks only when asked, so nothing follows the head. */
static int read_http_reply(struct client *client) {
    while (client->have < 12 || memcmp(client->input + client->have - 4, "\r\n\r\n", 4)) {
        size_t room = sizeof client->input - client->have;
        ssize_t size = recv(client->fd, client->input + client->have, room, 0);
        if (size == 0) errno = ECONNRESET;
        if (size <= 0) return errno == EAGAIN ? 0 : -1;
        client->have += size;
    }
    errno = ECONNREFUSED;
    if (memcmp(client->input + 9, "200", 3)) return -1;
    return say(client, opening.bytes, opening.size, ASKED);
}
/* Returns 1 once the server has replied, 0 to wait, and -1 with errno set on a failure. */
static int advance(struct client *client) {
    if (client->step == CONNECTING)
        return option.by_connect ? ask_proxy(client)
             : option.proxy.sin_family ? say(client, "\5\1\0", 3, GREETED)
             : say(client, opening.bytes, opening.size, ASKED);
    if (client->step == REQUESTED && option.by_connect) return read_http_reply(client);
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
    return client->step == GREETED ? ask_proxy(client)
                                   : say(client, opening.bytes, opening.size, ASKED);
}
static void hang_up(struct client *client, int error) {
    if (error) fail(error);
    close(client->fd);
    client->fd = 0;
}
static void dial(int poller, struct client *client) {
    struct sockaddr_in *peer = option.proxy.sin_family ? &option.proxy : &option.target;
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
                slot->size = dns ? write_query(slot->request, asked++ % names) : option.size;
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
                                   : size == (size_t)option.size ? packet + TAG_SIZE : NULL;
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
        else if (!strcmp(key, "--socks")) option.proxy = endpoint(value);
        else if (!strcmp(key, "--connect")) option.proxy = endpoint(value), option.by_connect = 1;
        else if (!strcmp(key, "--closer")) option.server_closes = !strcmp(value, "server");
        else if (!strcmp(key, "--names")) option.names = atoi(value);
        else if (!strcmp(key, "--size")) option.size = atoi(value);
        else if (!strcmp(key, "--source")) option.source = endpoint(value);
        else if (!strcmp(key, "--expect")) option.expect = endpoint(value).sin_addr;
        else if (!strcmp(key, "--name")) option.name = value;
        else if (!strcmp(key, "--first")) option.first = value;
        else die(key, "unknown option");
    }
    if (!(option.seconds > 0)) die("--seconds", "must be above 0");
    if (option.parallel < 1 || option.parallel > MAX_PARALLEL) die("--parallel", "out of range");
    if (option.size < REPLY_SIZE || option.size > PACKET) die("--size", "out of range");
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
