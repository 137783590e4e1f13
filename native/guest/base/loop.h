/*
 * The event loop of the main thread. Watches and timers live inside their owners, and may be
 * closed, stopped and freed from any callback. With no timer set, the loop sleeps without limit.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/epoll.h>

struct watch {
    int fd; /* Owned; -1 when closed. */
    uint32_t events;
    void (*ready)(struct watch *watch, uint32_t events);
};

struct timer {
    struct timer *next;
    uint64_t due_us;
    bool armed;
    void (*fire)(struct timer *timer);
};

struct loop {
    int epoll;
    struct timer *timers; /* Soonest first. */
    struct epoll_event batch[32];
    int batch_size;
};

int loop_init(struct loop *loop);
/* Waits once, unless `busy`, and runs what is ready. */
void loop_turn(struct loop *loop, bool busy);

/* With no events the descriptor leaves the epoll set, which would else go on reporting hang-ups. */
void watch_set(struct loop *loop, struct watch *watch, uint32_t events);
void watch_close(struct loop *loop, struct watch *watch);

void timer_start(struct loop *loop, struct timer *timer, uint64_t ms, void (*fire)(struct timer *));
void timer_stop(struct loop *loop, struct timer *timer);
