/* Reference-counted objects, which TypeScript knows by id. Any thread may retain or release. */
#ifndef AGENTENV_OBJECT_H
#define AGENTENV_OBJECT_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

struct object;
struct stall;

struct object_type {
    /* Frees what the object holds, but not the object itself. It may block. */
    void (*destroy)(struct object *object);
    /* Optional. Ends whatever runs or waits on the object's behalf, when its context closes.
     * Objects are stopped in the order of their `stop_phase`. */
    void (*stop)(struct object *object);
    enum { STOP_WORK, STOP_VOLUMES, STOP_TRANSPORTS, STOP_PHASES } stop_phase;
    /* Set for sources: see source.h. */
    int (*read)(struct object *object, uint8_t *to, uint64_t offset, size_t length,
                struct stall *stall);
};

/* The first member of every object. */
struct object {
    const struct object_type *type;
    atomic_uint references;
    uint64_t id;         /* 0 until it is published; never reused */
    struct object *next; /* belongs to the context's registry */
};

/* Zeroed memory of `size` bytes with one reference, or NULL. */
void *object_new(const struct object_type *type, size_t size);
/* Both accept NULL. */
void *object_retain(void *object);
void object_release(void *object);

#endif
