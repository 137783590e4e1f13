#include "filter.h"

#include <netinet/icmp6.h>
#include <netinet/ip_icmp.h>

#include "router.h"

/* A guest that floods its link must not keep a new policy waiting. */
#define FRAMES_PER_TURN 64

static void from_stack(void *context, const uint8_t *frame, size_t size) {
    struct filter *filter = context;
    struct packet packet;
    if (packet_parse(&packet, frame, size) < 0)
        return;
    struct flow *flow = flows_find(&filter->flows, &packet, REMOTE);
    if (flow)
        flows_follow(&filter->flows, flow, &packet, REMOTE);
    if (flow || packet.protocol == IPPROTO_ICMP)
        link_send(&filter->link, frame, size);
    else if (packet.protocol == IPPROTO_TCP && !(packet.flags & TH_RST) &&
             filter->stray_count < STRAYS_MAX)
        filter->strays[filter->stray_count++] = packet_reset(&packet);
}

int filter_init(struct filter *filter) {
    filter->link.fd = -1;
    int failed = policy_init(&filter->policy);
    if (!failed)
        failed = dns_init(&filter->dns, &filter->link, &filter->policy);
    return failed ? failed : stack_init(&filter->stack, from_stack, filter);
}

static bool is_opening(const struct packet *packet) {
    return (packet->flags & (TH_SYN | TH_ACK | TH_RST | TH_FIN)) == TH_SYN;
}

/* What libslirp would serve itself (DHCP, TFTP), or cannot carry. */
static bool is_unsupported(const struct filter *filter, const struct packet *packet) {
    if (packet->protocol == IPPROTO_ICMP)
        return packet->to.v6 || !filter->stack.can_ping;
    return packet->protocol == IPPROTO_UDP && address_equal(&packet->to, &GATEWAY4) &&
           (packet->to_port == 67 || packet->to_port == 69);
}

/* libslirp keeps a socket for ten seconds after its server closed, which many short ones add up. */
static void free_sockets(struct filter *filter) {
    for (size_t i = 0; i < filter->flows.used; i++) {
        struct flow *flow = &filter->flows.slots[i];
        if (!flow_over(flow))
            continue;
        struct packet reset = flow_segment(flow);
        reset.flags = TH_RST;
        flows_remove(&filter->flows, flow);
        stack_reset(&filter->stack, &reset, false);
    }
}

/* A segment of no known connection gets none: it is left over from before a fork or a pause. */
static struct flow *admit(struct filter *filter, const struct packet *packet) {
    struct flow *flow = flows_find(&filter->flows, packet, GUEST);
    if (flow && is_opening(packet) && !flow_connected(flow)) {
        flows_remove(&filter->flows, flow);
        flow = NULL;
    }
    if (flow || (packet->protocol == IPPROTO_TCP && !is_opening(packet)))
        return flow;
    if (!policy_allows(&filter->policy, &packet->to, false)) {
        filter->denied++;
        return NULL;
    }
    if (filter->stack.sockets >= SOCKETS_MAX / 2)
        free_sockets(filter);
    return flows_add(&filter->flows, packet);
}

static void from_guest(struct filter *filter, const uint8_t *frame, size_t size) {
    struct packet packet;
    if (packet_parse(&packet, frame, size) < 0) {
        router_answer_arp(&filter->link, frame, size);
        return;
    }
    bool v6 = packet.to.v6, icmp = packet.protocol == IPPROTO_ICMP;
    if (router_answer_neighbour(&filter->link, &packet) ||
        !address_equal(&packet.from, v6 ? &GUEST6 : &GUEST4) ||
        (icmp && packet.type != (v6 ? ICMP6_ECHO_REQUEST : ICMP_ECHO)))
        return;
    if (icmp && address_equal(&packet.to, v6 ? &GATEWAY6 : &GATEWAY4)) {
        stack_input(&filter->stack, &packet, frame);
        return;
    }
    if (packet.to_port == NS_DEFAULTPORT && address_equal(&packet.to, &GATEWAY4)) {
        dns_input(&filter->dns, &packet);
        return;
    }
    struct flow *flow = is_unsupported(filter, &packet) ? NULL : admit(filter, &packet);
    if (!flow) {
        router_refuse(&filter->link, &packet);
        return;
    }
    flows_follow(&filter->flows, flow, &packet, GUEST);
    stack_input(&filter->stack, &packet, frame);
}

void filter_run(struct filter *filter) {
    stack_run(&filter->stack);
    link_flush(&filter->link);
    const uint8_t *frame;
    size_t size;
    for (int i = 0; i < FRAMES_PER_TURN && (frame = link_receive(&filter->link, &size)); i++)
        from_guest(filter, frame, size);
    for (size_t i = 0; i < filter->stray_count; i++)
        stack_reset(&filter->stack, &filter->strays[i], true);
    filter->stray_count = 0;
    link_flush(&filter->link);
}

/*
 * A reset counts only at the very sequence number that its receiver expects, which is most likely
 * one of these two. At any other the receiver answers, and that segment of no flow is reset
 * exactly.
 */
static void cut(struct filter *filter, const struct flow *flow) {
    struct packet up = flow_segment(flow), down = packet_reply(&up);
    down.ack = flow->next[GUEST];
    down.flags = TH_RST | TH_ACK;
    up.flags = TH_RST;
    for (int guess = 0; guess < 2; guess++) {
        down.seq = guess ? flow->acked[GUEST] : flow->next[REMOTE];
        up.seq = guess ? flow->acked[REMOTE] : flow->next[GUEST];
        link_send_packet(&filter->link, &down);
        stack_reset(&filter->stack, &up, true);
    }
}

void filter_review(struct filter *filter) {
    for (size_t i = 0; i < filter->flows.used; i++) {
        struct flow flow = filter->flows.slots[i];
        if (!flow.protocol || policy_allows(&filter->policy, &flow.remote, true))
            continue;
        flows_remove(&filter->flows, &filter->flows.slots[i]);
        if (flow.protocol == IPPROTO_TCP && !flow_over(&flow))
            cut(filter, &flow);
    }
}
