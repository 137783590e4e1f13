/* Ethernet frames that carry TCP, UDP or ICMP. A packet points into its frame. Any thread. */
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stddef.h>

#include "address.h"

#define ETHERNET_HEADER 14
#define FRAME_MAX (ETHERNET_HEADER + 40 + 65535)

struct packet {
    uint8_t protocol; /* IPPROTO_TCP, IPPROTO_UDP, or IPPROTO_ICMP for both families */
    struct address from, to;
    uint16_t from_port, to_port; /* TCP and UDP */
    uint32_t seq, ack;           /* TCP */
    uint8_t flags;               /* TCP */
    uint8_t type, code;          /* ICMP */
    const uint8_t *data;         /* after the TCP or UDP header, or after ICMP's checksum */
    size_t size;
    const uint8_t *ip; /* the whole IP packet; set by packet_parse */
    size_t ip_size;
};

static inline uint16_t get16(const uint8_t *at) {
    return (uint16_t)(at[0] << 8 | at[1]);
}

static inline uint32_t get32(const uint8_t *at) {
    return (uint32_t)get16(at) << 16 | get16(at + 2);
}

static inline void put16(uint8_t *at, size_t value) {
    at[0] = (uint8_t)(value >> 8);
    at[1] = (uint8_t)value;
}

static inline void put32(uint8_t *at, uint32_t value) {
    put16(at, value >> 16);
    put16(at + 2, value);
}

/*
 * Refuses fragments, IP options and extension headers, so that the filter and libslirp cannot read
 * one packet in two ways. The link's MTU leaves a guest no need for fragments.
 */
int packet_parse(struct packet *packet, const uint8_t *frame, size_t size);

/* The bytes that packet_build adds to a packet's data, at most. */
#define PACKET_HEADERS (ETHERNET_HEADER + 40 + 20)

/* Writes the frame and returns its size. */
size_t packet_build(uint8_t *frame, const struct packet *packet);

/* An empty packet of the same protocol that goes the other way. */
struct packet packet_reply(const struct packet *packet);

/* The sequence number that follows a TCP segment. */
uint32_t packet_end(const struct packet *packet);

/* The reset with which a closed port answers this segment (RFC 9293, 3.10.7.1). */
struct packet packet_reset(const struct packet *packet);

/* The Internet checksum of `bytes`, given the sum of what precedes them. */
uint16_t checksum(uint64_t sum, const uint8_t *bytes, size_t size);
