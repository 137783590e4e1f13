/*
 * Stands between the link and the stack, and lets through only the flows that the policy allows.
 * It owns all its parts, for the life of the process. Main thread only.
 */
#pragma once

#include "dns.h"
#include "flows.h"
#include "stack.h"

#define STRAYS_MAX 64

struct filter {
    uint64_t denied;
    /* Resets owed to the stack, which cannot take them while it is sending. */
    size_t stray_count;
    struct packet strays[STRAYS_MAX];
    struct stack stack;
    struct dns dns;
    struct flows flows;
    struct policy policy;
    struct link link;
};

/* `filter` starts as zeros. */
int filter_init(struct filter *filter);

/* Does a bounded share of the work that a poll announced. */
void filter_run(struct filter *filter);

/* After a change of policy: resets both ends of each connection that it no longer allows. */
void filter_review(struct filter *filter);
