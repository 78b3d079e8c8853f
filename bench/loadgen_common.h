/* The load generator's options, counting and socket helpers. */
#pragma once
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

#define TAG "loadgen-" /* followed by E for one reply, C for a close after it, or B for a stream */
enum { TAG_SIZE = 8, REPLY_SIZE = TAG_SIZE + 4, PACKET = 1472, BATCH = 64,
       CHUNK = 1 << 18, MAX_PARALLEL = 256, MAX_NAME = 200, MAX_SAMPLES = 1 << 22 };
static const double CONNECTION_TIMEOUT = 2, DATAGRAM_TIMEOUT = 0.25;

static struct {
    struct sockaddr_in target, proxy, source;
    struct in_addr expect;
    const char *name, *first;
    double seconds;
    int parallel, count, pause, names, size, by_connect, server_closes;
} option = {.parallel = 16, .first = "", .size = 64};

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
