#include "flows.h"

#include "clock.h"

/* libslirp keeps an idle UDP socket this long, and gives up on a TCP handshake sooner. */
#define IDLE_SECONDS 240

static struct flow key_of(const struct packet *packet, enum side sender) {
    bool out = sender == GUEST;
    struct flow key = {.protocol = packet->protocol, .remote = out ? packet->to : packet->from};
    key.port[GUEST] = out ? packet->from_port : packet->to_port;
    if (packet->protocol == IPPROTO_TCP)
        key.port[REMOTE] = out ? packet->to_port : packet->from_port;
    return key;
}

static uint16_t *bucket_of(struct flows *flows, const struct flow *key) {
    uint16_t hash = checksum(key->port[GUEST] + key->port[REMOTE], key->remote.bytes, 16);
    return &flows->buckets[hash % FLOW_BUCKETS];
}

bool flow_connected(const struct flow *flow) {
    return flow->protocol == IPPROTO_TCP && flow->spoke[REMOTE] &&
           !(flow->finished[GUEST] && flow->finished[REMOTE]);
}

bool flow_over(const struct flow *flow) {
    return flow->protocol == IPPROTO_TCP && flow->finished[GUEST] && flow->finished[REMOTE] &&
           flow->acked[GUEST] == flow->next[REMOTE] && flow->acked[REMOTE] == flow->next[GUEST];
}

struct packet flow_segment(const struct flow *flow) {
    return (struct packet){
        .protocol = IPPROTO_TCP,
        .from = flow->remote.v6 ? GUEST6 : GUEST4,
        .to = flow->remote,
        .from_port = flow->port[GUEST],
        .to_port = flow->port[REMOTE],
        .seq = flow->next[GUEST],
    };
}

struct flow *flows_find(struct flows *flows, const struct packet *packet, enum side sender) {
    struct flow key = key_of(packet, sender);
    for (uint16_t at = *bucket_of(flows, &key); at; at = flows->slots[at - 1].chain) {
        struct flow *flow = &flows->slots[at - 1];
        if (flow->protocol != key.protocol || flow->port[GUEST] != key.port[GUEST] ||
            flow->port[REMOTE] != key.port[REMOTE] || !address_equal(&flow->remote, &key.remote))
            continue;
        if (flow_connected(flow) || clock_seconds() - flow->seen <= IDLE_SECONDS)
            return flow;
        flows_remove(flows, flow);
        break;
    }
    return NULL;
}

void flows_remove(struct flows *flows, struct flow *flow) {
    uint16_t *at = bucket_of(flows, flow);
    while (&flows->slots[*at - 1] != flow)
        at = &flows->slots[*at - 1].chain;
    *at = flow->chain;
    flow->protocol = 0;
}

static struct flow *make_room(struct flows *flows) {
    struct flow *oldest = NULL;
    for (struct flow *flow = flows->slots; flow < flows->slots + flows->used; flow++) {
        if (!flow->protocol)
            return flow;
        if (!flow_connected(flow) && (!oldest || flow->seen < oldest->seen))
            oldest = flow;
    }
    if (flows->used < FLOWS_MAX)
        return &flows->slots[flows->used++];
    if (oldest)
        flows_remove(flows, oldest);
    return oldest;
}

struct flow *flows_add(struct flows *flows, const struct packet *packet) {
    struct flow *flow = make_room(flows);
    if (!flow)
        return NULL;
    *flow = key_of(packet, GUEST);
    uint16_t *bucket = bucket_of(flows, flow);
    flow->chain = *bucket;
    *bucket = (uint16_t)(flow - flows->slots + 1);
    return flow;
}

void flows_follow(struct flows *flows, struct flow *flow, const struct packet *packet,
                  enum side sender) {
    flow->seen = clock_seconds();
    if (packet->protocol != IPPROTO_TCP)
        return;
    if (packet->flags & TH_RST) {
        flows_remove(flows, flow);
        return;
    }
    uint32_t end = packet_end(packet);
    if (!flow->spoke[sender] || (int32_t)(end - flow->next[sender]) > 0)
        flow->next[sender] = end;
    if (packet->flags & TH_ACK)
        flow->acked[sender] = packet->ack;
    flow->spoke[sender] = true;
    flow->finished[sender] |= packet->flags & TH_FIN;
}
