/* One queue of a ublk device, and the thread that serves it from whichever volume is bound. The
 * device owns its queues and their binding. Only a queue's own thread may answer its requests, so a
 * parked one is handed back to that thread when it completes. */
#ifndef AGENTENV_UBLK_QUEUE_H
#define AGENTENV_UBLK_QUEUE_H

#include "volume.h"

enum { UBLK_DEPTH = 120, UBLK_REQUEST_BYTES = 512 << 10 };

/* What a device's queues share. */
struct ublk_binding {
    struct context *context;
    const struct object *device;
    int channel;          /* the character device */
    atomic_bool stopping; /* the device is being taken away on purpose */
    atomic_bool lost;     /* it has been taken away by someone else */
    atomic_bool dropped;  /* a write to a closed volume was thrown away */

    pthread_mutex_t lock;  /* guards these two */
    struct volume *volume; /* while NULL, the device reads as zeros and keeps nothing */
    bool touched;          /* since the volume changed: the kernel may have cached something */
};

struct ublk_queue;

/* Returns once the kernel can hand requests over: 0, or -errno and nothing to free. */
int ublk_queue_start(struct ublk_binding *binding, uint16_t index, struct ublk_queue **queue);
/* The thread ends as soon as none of its requests is parked, and the kernel fails all later ones.
 */
void ublk_queue_quit(struct ublk_queue *queue);
/* Quits, and waits for the thread. */
void ublk_queue_free(struct ublk_queue *queue);

#endif
