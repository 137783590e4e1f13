#include "stack.h"

#include <errno.h>
#include <slirp/libslirp.h>
#include <string.h>
#include <unistd.h>

#include "clock.h"
#include "router.h"

/*
 * libslirp does not scale windows, so 64 KiB are in flight at most. That must be several segments,
 * or each would wait for a delayed acknowledgement.
 */
#define SEGMENT_PACKET_MAX 16384

static ssize_t on_frame(const void *frame, size_t size, void *opaque) {
    struct stack *stack = opaque;
    stack->deliver(stack->context, frame, size);
    return (ssize_t)size;
}

static void on_opened(int fd, void *opaque) {
    ((struct stack *)opaque)->sockets += fd >= 0;
}

static void on_closing(int fd, void *opaque) {
    struct stack *stack = opaque;
    stack->sockets -= fd >= 0;
    if (stack->resetting)
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
}

static int64_t on_clock(void *opaque) {
    (void)opaque;
    return clock_ns();
}

static void ignore_error(const char *message, void *opaque) {
    (void)message, (void)opaque;
}

static void ignore_notice(void *opaque) {
    (void)opaque;
}

/* The only timer sends router advertisements, which a guest with fixed addresses does not need. */
static void *no_timer(SlirpTimerCb fire, void *argument, void *opaque) {
    (void)fire, (void)argument;
    return opaque;
}

static void ignore_timer(void *timer, int64_t at, void *opaque) {
    (void)timer, (void)at, (void)opaque;
}

static const SlirpCb CALLBACKS = {
    .send_packet = on_frame,
    .guest_error = ignore_error,
    .clock_get_ns = on_clock,
    .timer_new = no_timer,
    .timer_mod = ignore_timer,
    .register_poll_fd = on_opened,
    .unregister_poll_fd = on_closing,
    .notify = ignore_notice,
};

/* A restored guest knows its router already, and would never introduce itself. */
static void introduce_guest(struct stack *stack) {
    uint8_t frame[ADVERT_FRAME];
    router_build_arp(frame, &GUEST4, GUEST_MAC, &GATEWAY4);
    slirp_input(stack->slirp, frame, ARP_FRAME);
    size_t size = router_build_advert(frame, &GUEST6, GUEST_MAC, &GATEWAY6);
    slirp_input(stack->slirp, frame, (int)size);
}

int stack_init(struct stack *stack, void (*deliver)(void *, const uint8_t *, size_t),
               void *context) {
    SlirpConfig config = {
        .version = 3,
        .in_enabled = true,
        .vnetwork.s_addr = htonl(get32(GATEWAY4.bytes) & ~7U),
        .vnetmask.s_addr = htonl(~7U),
        .vhost.s_addr = htonl(get32(GATEWAY4.bytes)),
        .in6_enabled = true,
        .vprefix_len = 64,
        .if_mtu = LINK_MTU,
        .if_mru = SEGMENT_PACKET_MAX,
        .disable_dns = true,
    };
    memcpy(&config.vprefix_addr6, GATEWAY6.bytes, 8);
    memcpy(&config.vhost6, GATEWAY6.bytes, 16);
    *stack = (struct stack){.deliver = deliver, .context = context};
    stack->slirp = slirp_new(&config, &CALLBACKS, stack);
    if (!stack->slirp)
        return -ENOTSUP;
    introduce_guest(stack);
    int ping = socket(AF_INET, SOCK_DGRAM, IPPROTO_ICMP);
    stack->can_ping = ping >= 0 && close(ping) == 0;
    return 0;
}

void stack_input(struct stack *stack, const struct packet *packet, const uint8_t *frame) {
    stack->resetting = packet->flags & TH_RST;
    slirp_input(stack->slirp, frame, (int)(ETHERNET_HEADER + packet->ip_size));
    stack->resetting = false;
}

void stack_reset(struct stack *stack, const struct packet *reset, bool abrupt) {
    uint8_t frame[PACKET_HEADERS];
    stack->resetting = abrupt;
    slirp_input(stack->slirp, frame, (int)packet_build(frame, reset));
    stack->resetting = false;
}

static const struct {
    int slirp;
    short poll;
} EVENTS[] = {{SLIRP_POLL_IN, POLLIN},
              {SLIRP_POLL_OUT, POLLOUT},
              {SLIRP_POLL_ERR, POLLERR},
              {SLIRP_POLL_HUP, POLLHUP}};

static int add_poll(int fd, int wanted, void *opaque) {
    struct stack *stack = opaque;
    if (!stack->reading)
        wanted &= ~SLIRP_POLL_IN;
    if (stack->poll_count == SOCKETS_MAX || !(wanted & (SLIRP_POLL_IN | SLIRP_POLL_OUT)))
        return -1;
    struct pollfd poll = {.fd = fd};
    for (size_t i = 0; i < sizeof EVENTS / sizeof *EVENTS; i++)
        if (wanted & EVENTS[i].slirp)
            poll.events = (short)(poll.events | EVENTS[i].poll);
    stack->polls[stack->poll_count] = poll;
    return stack->poll_count++;
}

static int get_events(int index, void *opaque) {
    const struct pollfd *poll = &((struct stack *)opaque)->polls[index];
    /* poll reports a hang-up unasked, and libslirp would read it into a buffer that is full. */
    int happened = poll->events & POLLIN ? poll->revents : poll->revents ? POLLOUT : 0;
    int events = 0;
    for (size_t i = 0; i < sizeof EVENTS / sizeof *EVENTS; i++)
        if (happened & EVENTS[i].poll)
            events |= EVENTS[i].slirp;
    return events;
}

int stack_poll(struct stack *stack, struct pollfd *polls, bool reading, int *timeout_ms) {
    uint32_t timeout = UINT32_MAX;
    stack->polls = polls;
    stack->poll_count = 0;
    stack->reading = reading;
    slirp_pollfds_fill(stack->slirp, &timeout, add_poll, stack);
    /* It asks for a whole second only when it has no socket, and so no timer. */
    *timeout_ms = timeout >= 1000 ? -1 : (int)timeout;
    return stack->poll_count;
}

void stack_run(struct stack *stack) {
    slirp_pollfds_poll(stack->slirp, false, get_events, stack);
}
