#include "packet.h"

#include <errno.h>
#include <net/ethernet.h>
#include <string.h>

/* Returns the size of the IP header. */
static int parse_ip(struct packet *packet, uint16_t ethertype, const uint8_t *ip, size_t size) {
    bool v6 = ethertype == ETHERTYPE_IPV6;
    size_t header = v6 ? 40 : 20;
    if ((!v6 && ethertype != ETHERTYPE_IP) || size < header)
        return -EPROTO;
    if (v6 ? ip[0] >> 4 != 6 : ip[0] != 0x45 || (get16(ip + 6) & 0x3fff))
        return -EPROTO;
    uint8_t protocol = ip[v6 ? 6 : 9];
    if (protocol == (v6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP))
        protocol = IPPROTO_ICMP;
    else if (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP)
        return -EPROTO;
    *packet = (struct packet){
        .protocol = protocol,
        .from = address_from(v6, ip + (v6 ? 8 : 12)),
        .to = address_from(v6, ip + (v6 ? 24 : 16)),
        .ip = ip,
        .ip_size = v6 ? header + get16(ip + 4) : get16(ip + 2),
    };
    return packet->ip_size < header + 8 || packet->ip_size > size ? -EPROTO : (int)header;
}

int packet_parse(struct packet *packet, const uint8_t *frame, size_t size) {
    if (size < ETHERNET_HEADER)
        return -EPROTO;
    int ip = parse_ip(packet, get16(frame + 12), frame + ETHERNET_HEADER, size - ETHERNET_HEADER);
    if (ip < 0)
        return ip;
    const uint8_t *at = packet->ip + ip;
    size_t left = packet->ip_size - (size_t)ip, header;
    if (packet->protocol == IPPROTO_ICMP) {
        packet->type = at[0];
        packet->code = at[1];
        header = 4;
    } else if (packet->protocol == IPPROTO_UDP) {
        if (get16(at + 4) != left)
            return -EPROTO;
        header = 8;
    } else {
        header = left < 20 ? 0 : (size_t)(at[12] >> 4) * 4;
        if (header < 20 || header > left)
            return -EPROTO;
        packet->seq = get32(at + 4);
        packet->ack = get32(at + 8);
        packet->flags = at[13];
    }
    if (packet->protocol != IPPROTO_ICMP) {
        packet->from_port = get16(at);
        packet->to_port = get16(at + 2);
    }
    packet->data = at + header;
    packet->size = left - header;
    return 0;
}

uint16_t checksum(uint64_t sum, const uint8_t *bytes, size_t size) {
    size_t at = 0;
    for (; at + 4 <= size; at += 4)
        sum += get32(bytes + at);
    for (; at < size; at++)
        sum += (uint64_t)bytes[at] << (at % 2 ? 0 : 8);
    while (sum >> 16)
        sum = (sum & 0xffff) + (sum >> 16);
    return (uint16_t)~sum;
}

/* Writes the header and the data, and returns their size. */
static size_t build_transport(uint8_t *at, const struct packet *packet) {
    size_t header = packet->protocol == IPPROTO_TCP ? 20 : packet->protocol == IPPROTO_UDP ? 8 : 4;
    memset(at, 0, header);
    if (packet->protocol == IPPROTO_ICMP) {
        at[0] = packet->type;
        at[1] = packet->code;
    } else {
        put16(at, packet->from_port);
        put16(at + 2, packet->to_port);
    }
    if (packet->protocol == IPPROTO_UDP)
        put16(at + 4, header + packet->size);
    if (packet->protocol == IPPROTO_TCP) {
        put32(at + 4, packet->seq);
        put32(at + 8, packet->ack);
        at[12] = 5 << 4;
        at[13] = packet->flags;
        put16(at + 14, 0xffff);
    }
    if (packet->size)
        memcpy(at + header, packet->data, packet->size);
    return header + packet->size;
}

size_t packet_build(uint8_t *frame, const struct packet *packet) {
    bool v6 = packet->to.v6, icmp = packet->protocol == IPPROTO_ICMP;
    uint8_t protocol = icmp && v6 ? IPPROTO_ICMPV6 : packet->protocol;
    size_t header = v6 ? 40 : 20, width = v6 ? 16 : 4;
    uint8_t *ip = frame + ETHERNET_HEADER, *transport = ip + header, *ends = transport - 2 * width;
    size_t size = build_transport(transport, packet);

    memcpy(frame, GUEST_MAC, ETH_ALEN);
    memcpy(frame + ETH_ALEN, GATEWAY_MAC, ETH_ALEN);
    put16(frame + 12, v6 ? ETHERTYPE_IPV6 : ETHERTYPE_IP);
    memset(ip, 0, header);
    ip[0] = v6 ? 0x60 : 0x45;
    put16(ip + (v6 ? 4 : 2), v6 ? size : header + size);
    ip[v6 ? 6 : 9] = protocol;
    ip[v6 ? 7 : 8] = 255; /* neighbour discovery accepts no other hop limit */
    memcpy(ends, packet->from.bytes, width);
    memcpy(ends + width, packet->to.bytes, width);
    if (!v6)
        put16(ip + 10, checksum(0, ip, header));

    uint16_t sum = icmp && !v6 ? checksum(0, transport, size)
                               : checksum(protocol + size, ends, 2 * width + size);
    put16(transport + (icmp ? 2 : protocol == IPPROTO_UDP ? 6 : 16), sum ? sum : 0xffff);
    return ETHERNET_HEADER + header + size;
}

struct packet packet_reply(const struct packet *packet) {
    return (struct packet){
        .protocol = packet->protocol,
        .from = packet->to,
        .to = packet->from,
        .from_port = packet->to_port,
        .to_port = packet->from_port,
    };
}

uint32_t packet_end(const struct packet *packet) {
    return packet->seq + (uint32_t)packet->size + !!(packet->flags & TH_SYN) +
           !!(packet->flags & TH_FIN);
}

struct packet packet_reset(const struct packet *packet) {
    struct packet reset = packet_reply(packet);
    bool acknowledges = packet->flags & TH_ACK;
    reset.flags = acknowledges ? TH_RST : TH_RST | TH_ACK;
    reset.seq = acknowledges ? packet->ack : 0;
    reset.ack = acknowledges ? 0 : packet_end(packet);
    return reset;
}
