/* A runtime's claim on ublk devices: a mark that each of its devices carries in the kernel, and a
 * locked folder, named after the mark, for their nodes. Every device holds a reference, so the lock
 * outlasts them all, and a folder that is not locked names devices that anyone may reap. Any
 * thread may use it. */
#ifndef AGENTENV_UBLK_OWNER_H
#define AGENTENV_UBLK_OWNER_H

#include "call.h"

struct ublk_owner {
    struct object object;
    int control, folder;
    uint64_t mark;
    atomic_bool left_behind; /* a device could not be deleted, so the folder stays for a reaper */
    char path[];
};

extern const struct object_type ublk_owner_type;

#endif
