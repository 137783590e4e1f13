/*
 * The guest's name server, at the gateway's address. It passes on the questions that the policy
 * permits, and teaches the policy each answer before the guest has it. Main thread only.
 */
#pragma once

#include "dns_tcp.h"
#include "policy.h"

struct dns {
    struct link *link;     /* borrowed */
    struct policy *policy; /* borrowed */
    uint64_t denied;
    struct dns_tcp tcp;
    struct resolver resolver;
};

int dns_init(struct dns *dns, struct link *link, struct policy *policy);

/* Takes a TCP or UDP packet for port 53. */
void dns_input(struct dns *dns, const struct packet *packet);

/* Sends the answers that are ready. Call it when resolver.wake is readable. */
void dns_run(struct dns *dns);
