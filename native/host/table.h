/* An extent table: sorted, disjoint ranges, each read from a source or as zeros. One thread builds
 * it; once published it never changes, and is itself a source whose gaps are zeros. It holds a
 * reference to each of its sources. */
#ifndef AGENTENV_TABLE_H
#define AGENTENV_TABLE_H

#include "source.h"

struct extent {
    uint64_t start, length;
    struct object *source; /* NULL for zeros, which hide what lies below */
    uint64_t offset;       /* in the source */
};

struct table {
    struct object object;
    struct extent *extents;
    size_t count, capacity;
    struct object **held;
    size_t held_count;
    uint64_t data_bytes;
    int error; /* the first failure while building, which `table_publish` reports */
};

extern const struct object_type table_type;

/* NULL without memory. It holds `source`, which may be NULL. */
struct table *table_new(struct object *source);
/* Extents come in order. One that continues the last is joined to it. */
void table_append(struct table *table, struct extent extent);
/* Takes over the caller's reference. Returns the id or -errno. */
int64_t table_publish(struct context *context, struct table *table);
/* Reads with the gaps taken from `below`. */
int table_read_over(const struct table *table, struct object *below, uint8_t *to, uint64_t offset,
                    size_t length, struct stall *stall);

#endif
