#include "router.h"

#include <net/ethernet.h>
#include <net/if_arp.h>
#include <netinet/icmp6.h>
#include <netinet/ip_icmp.h>
#include <string.h>

void router_build_arp(uint8_t frame[ARP_FRAME], const struct address *who, const uint8_t *mac,
                      const struct address *to) {
    static const uint8_t head[] = {0x08, 0x06, 0, ARPHRD_ETHER, 0x08, 0, 6, 4, 0, ARPOP_REPLY};
    memcpy(frame, GUEST_MAC, ETH_ALEN);
    memcpy(frame + 6, mac, ETH_ALEN);
    memcpy(frame + 12, head, sizeof head);
    memcpy(frame + 22, mac, ETH_ALEN);
    memcpy(frame + 28, who->bytes, 4);
    memcpy(frame + 32, GUEST_MAC, ETH_ALEN);
    memcpy(frame + 38, to->bytes, 4);
}

void router_answer_arp(struct link *link, const uint8_t *frame, size_t size) {
    if (size < ARP_FRAME || get16(frame + 12) != ETHERTYPE_ARP ||
        get16(frame + 20) != ARPOP_REQUEST || memcmp(frame + 38, GATEWAY4.bytes, 4) != 0)
        return;
    uint8_t reply[ARP_FRAME];
    router_build_arp(reply, &GATEWAY4, GATEWAY_MAC, &GUEST4);
    link_send(link, reply, sizeof reply);
}

size_t router_build_advert(uint8_t frame[ADVERT_FRAME], const struct address *who,
                           const uint8_t *mac, const struct address *to) {
    uint8_t body[28] = {0xe0 /* router, solicited, override */, [20] = ND_OPT_TARGET_LINKADDR, 1};
    memcpy(body + 4, who->bytes, 16);
    memcpy(body + 22, mac, ETH_ALEN);
    size_t size = packet_build(frame, &(struct packet){.protocol = IPPROTO_ICMP,
                                                       .type = ND_NEIGHBOR_ADVERT,
                                                       .from = *who,
                                                       .to = *to,
                                                       .data = body,
                                                       .size = sizeof body});
    memcpy(frame + ETH_ALEN, mac, ETH_ALEN);
    return size;
}

bool router_answer_neighbour(struct link *link, const struct packet *packet) {
    if (packet->protocol != IPPROTO_ICMP || !packet->to.v6 || packet->type != ND_NEIGHBOR_SOLICIT ||
        packet->size < 20 || memcmp(packet->data + 4, GATEWAY6.bytes, 16) != 0)
        return false;
    uint8_t reply[ADVERT_FRAME];
    link_send(link, reply, router_build_advert(reply, &GATEWAY6, GATEWAY_MAC, &packet->from));
    return true;
}

void router_refuse(struct link *link, const struct packet *packet) {
    if (packet->protocol == IPPROTO_TCP) {
        struct packet reset = packet_reset(packet);
        if (!(packet->flags & TH_RST))
            link_send_packet(link, &reset);
        return;
    }
    bool v6 = packet->to.v6;
    uint8_t body[4 + 128] = {0};
    size_t quoted = packet->ip_size < sizeof body - 4 ? packet->ip_size : sizeof body - 4;
    memcpy(body + 4, packet->ip, quoted);
    link_send_packet(link, &(struct packet){
                               .protocol = IPPROTO_ICMP,
                               .type = v6 ? ICMP6_DST_UNREACH : ICMP_DEST_UNREACH,
                               .code = v6 ? ICMP6_DST_UNREACH_ADMIN : ICMP_PKT_FILTERED,
                               .from = v6 ? GATEWAY6 : GATEWAY4,
                               .to = packet->from,
                               .data = body,
                               .size = 4 + quoted,
                           });
}
