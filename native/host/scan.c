/* Lists the pages that a VMM has changed. Its RAM is a private mapping of a file, so those are the
 * pages that are present or swapped out, and are no longer the file's. */
#include <errno.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "child.h"
#include "file.h"
#include "table.h"

enum { PAGE = 4096, BATCH = 8192 };

/* PAGEMAP_SCAN (Linux 6.7), which older headers lack: Documentation/admin-guide/mm/pagemap.rst. */
struct scan_request {
    uint64_t size, flags, start, end, walk_end, vec, vec_len, max_pages;
    uint64_t inverted, required, any_of, returned;
};
struct scan_run {
    uint64_t start, end, categories;
};
#define SCAN_IOCTL _IOWR('f', 16, struct scan_request)
enum { IS_FILE = 1 << 2, IS_PRESENT = 1 << 3, IS_SWAPPED = 1 << 4 };
/* The same three facts, as bits of a pagemap entry. */
enum { ENTRY_FILE = 61, ENTRY_SWAPPED = 62, ENTRY_PRESENT = 63 };

struct scan {
    int pagemap;
    struct object *child;
    struct table *table;
    /* The piece of RAM being scanned. In an anonymous one, which a balloon has mapped over the
     * file, a page that is absent has changed too: to zeros. */
    uint64_t address, offset, end;
    bool anonymous;
    uint64_t listed; /* the address up to which the table is complete */
    union {
        struct scan_run runs[BATCH];
        uint64_t entries[BATCH];
    };
};

static void list(struct scan *scan, uint64_t from, uint64_t to) {
    uint64_t shift = scan->offset - scan->address;
    if (scan->anonymous)
        table_append(scan->table,
                     (struct extent){scan->listed + shift, from - scan->listed, NULL, 0});
    table_append(scan->table, (struct extent){from + shift, to - from, scan->child, from});
    scan->listed = to;
}

static int scan_by_ioctl(struct scan *scan) {
    struct scan_request request = {.size = sizeof request,
                                   .start = scan->address,
                                   .end = scan->end,
                                   .vec = (uint64_t)scan->runs,
                                   .vec_len = BATCH,
                                   .inverted = IS_FILE,
                                   .required = IS_FILE,
                                   .any_of = IS_PRESENT | IS_SWAPPED};
    while (request.start < scan->end) {
        int count = ioctl(scan->pagemap, SCAN_IOCTL, &request);
        if (count < 0)
            return -errno;
        for (int i = 0; i < count; i++)
            list(scan, scan->runs[i].start, scan->runs[i].end);
        /* Some kernels report a walk_end from before the last runs that they returned. */
        request.start = request.walk_end > scan->listed ? request.walk_end : scan->listed;
    }
    return 0;
}

static int scan_by_reading(struct scan *scan) {
    for (uint64_t at = scan->address; at < scan->end;) {
        size_t count = smaller(BATCH, (scan->end - at) / PAGE);
        int error = read_fully(scan->pagemap, (uint8_t *)scan->entries,
                               at / PAGE * sizeof(uint64_t), count * sizeof(uint64_t));
        if (error)
            return error;
        for (size_t i = 0; i < count; i++, at += PAGE) {
            uint64_t entry = scan->entries[i];
            if (((entry >> ENTRY_PRESENT | entry >> ENTRY_SWAPPED) & ~(entry >> ENTRY_FILE)) & 1)
                list(scan, at, at + PAGE);
        }
    }
    return 0;
}

static int scan_pieces(struct scan *scan, const struct call *call) {
    bool by_reading = call_number(call, 1);
    int error = 0;
    for (size_t i = 2; !error && i + 4 <= call->count; i += 4) {
        scan->listed = scan->address = call_number(call, i);
        scan->offset = call_number(call, i + 1);
        scan->end = scan->address + call_number(call, i + 2);
        scan->anonymous = call_number(call, i + 3);
        if (!by_reading) {
            error = scan_by_ioctl(scan);
            by_reading = error == -ENOTTY;
        }
        if (by_reading)
            error = scan_by_reading(scan);
        list(scan, scan->end, scan->end);
    }
    /* The ioctl finds nothing, without an error, in a process that has died. A read says so. */
    if (!error)
        error = read_fully(scan->pagemap, (uint8_t *)scan->entries, 0, sizeof(uint64_t));
    return error == -ENODATA ? -ESRCH : error;
}

/* Job. [frozen child, 1 to do without the ioctl, then for each piece of RAM in order of offset:
 * address, offset in RAM, length, anonymous]. Returns a table that reads from the child. */
OPERATION(child_scan) {
    struct scan *scan = calloc(1, sizeof *scan);
    if (!scan)
        return -ENOMEM;
    struct child *child = call_object(call, 0, &child_type);
    scan->child = (struct object *)child;
    scan->table = table_new(scan->child);
    scan->pagemap = child ? child_open_pagemap(child) : -ESRCH;
    int64_t result = scan->pagemap < 0 ? scan->pagemap
                     : scan->table     ? scan_pieces(scan, call)
                                       : -ENOMEM;
    if (result == 0)
        result = table_publish(call->context, object_retain(scan->table));
    if (scan->pagemap >= 0)
        close(scan->pagemap);
    object_release(scan->table);
    object_release(child);
    free(scan);
    return result;
}
