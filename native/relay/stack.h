/*
 * libslirp, which turns the guest's TCP and UDP into calls on the host's sockets. It owns those
 * sockets, and knows nothing of the policy. Main thread only.
 */
#pragma once

#include <poll.h>

#include "packet.h"

/* The relay's limit on descriptors, and so on a guest's connections. */
#define SOCKETS_MAX 2048

struct stack {
    struct Slirp *slirp;
    /* Gets each frame for the guest, and must not call back into the stack. */
    void (*deliver)(void *context, const uint8_t *frame, size_t size);
    void *context;
    int sockets; /* how many are open */
    bool can_ping;
    bool resetting; /* a socket that closes now tells its peer of a reset, not of an end */
    bool reading;
    struct pollfd *polls;
    int poll_count;
};

int stack_init(struct stack *stack, void (*deliver)(void *, const uint8_t *, size_t),
               void *context);

/* `packet` is what `frame` holds. */
void stack_input(struct stack *stack, const struct packet *packet, const uint8_t *frame);

/* Feeds it a reset in the guest's name. Unless `abrupt`, the remote end sees an orderly close. */
void stack_reset(struct stack *stack, const struct packet *reset, bool abrupt);

/*
 * Fills `polls`, which has room for SOCKETS_MAX, and returns how many. Unless `reading`, data
 * waits in the host's sockets. After the poll, stack_run acts on them.
 */
int stack_poll(struct stack *stack, struct pollfd *polls, bool reading, int *timeout_ms);
void stack_run(struct stack *stack);
