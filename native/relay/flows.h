/*
 * The conversations that the policy let through. Nothing else passes, in either direction.
 * The table owns its flows; a pointer lasts until the next flows_add. Main thread only.
 */
#pragma once

#include "packet.h"

#define FLOWS_MAX 4096
#define FLOW_BUCKETS 1024

enum side { GUEST, REMOTE };

/* Only TCP has a remote port, since a UDP server may answer from another one. */
struct flow {
    uint8_t protocol; /* 0 in a free slot */
    struct address remote;
    uint16_t port[2];
    uint16_t chain; /* 1 + the index of the next flow in its bucket, or 0 */
    bool spoke[2], finished[2];
    uint32_t next[2];  /* the sequence number after all that each side has sent */
    uint32_t acked[2]; /* what each side last acknowledged */
    int64_t seen;      /* in clock_seconds */
};

struct flows {
    size_t used; /* slots from here on were never touched */
    uint16_t buckets[FLOW_BUCKETS];
    struct flow slots[FLOWS_MAX];
};

struct flow *flows_find(struct flows *flows, const struct packet *packet, enum side sender);

/* For a packet of the guest's. NULL if every slot holds an open TCP connection. */
struct flow *flows_add(struct flows *flows, const struct packet *packet);
void flows_remove(struct flows *flows, struct flow *flow);

/* Follows a packet that passes. A reset removes the flow. */
void flows_follow(struct flows *flows, struct flow *flow, const struct packet *packet,
                  enum side sender);

/* An empty segment of a TCP flow, from the guest. */
struct packet flow_segment(const struct flow *flow);

/* Whether both sides have closed a TCP connection, and each has had all that the other sent. */
bool flow_over(const struct flow *flow);

/* Whether this is a TCP connection that was accepted and has not been closed by both sides. */
bool flow_connected(const struct flow *flow);
