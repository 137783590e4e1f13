/*
 * Decides where a guest may send. A rule about a name applies to the addresses that the relay's
 * own look-ups gave for it. The policy owns its rules and those names. Main thread only.
 */
#pragma once

#include "rules.h"

/* Stands for the host's 127.0.0.1, which the guest reaches at the gateway's address. */
#define HOST_NAME "host.agentenv.internal"

#define KNOWN_MAX 4096

/* That `name` led to `address`. */
struct known {
    char *name;
    struct address address;
    int64_t expires; /* in clock_seconds */
    bool alias;      /* only an answer mentioned the name, so it can close but never open */
    enum match allowed;
    bool denied;
};

struct policy {
    int routes;
    bool in_force; /* nothing passes until the first policy_replace */
    struct rules allow, deny;
    size_t known_count;
    struct known known[KNOWN_MAX];
};

int policy_init(struct policy *policy);

/* Takes over both lists, and leaves them empty. */
void policy_replace(struct policy *policy, struct rules *allow, struct rules *deny);

/* When the table is full, the entry that is nearest to its end makes room. */
void policy_learn(struct policy *policy, const char *name, const struct address *address,
                  int64_t seconds, bool alias);

/* A connection that is `open` already outlives the answer that it was made from. */
bool policy_allows(const struct policy *policy, const struct address *address, bool open);

/* Whether a question about `name` may leave the host. */
bool policy_resolves(const struct policy *policy, const char *name);
