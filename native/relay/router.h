/* What a guest expects of its router, short of routing. Main thread only. */
#pragma once

#include "link.h"

/* Answers an ARP request for the gateway. Ignores any other frame. */
void router_answer_arp(struct link *link, const uint8_t *frame, size_t size);

/* Answers a neighbour solicitation for the gateway. Returns whether `packet` was one. */
bool router_answer_neighbour(struct link *link, const struct packet *packet);

/* Makes the guest's call fail at once: a reset for TCP, "prohibited" for the rest. */
void router_refuse(struct link *link, const struct packet *packet);

#define ARP_FRAME (ETHERNET_HEADER + 28)
#define ADVERT_FRAME (PACKET_HEADERS + 28)

/* These write the frames by which `who`, at `mac`, makes itself known to `to`. */
void router_build_arp(uint8_t frame[ARP_FRAME], const struct address *who, const uint8_t *mac,
                      const struct address *to);
size_t router_build_advert(uint8_t frame[ADVERT_FRAME], const struct address *who,
                           const uint8_t *mac, const struct address *to);
