/*
 * A set of folder entries, each known by its folder's inode and its name, whatever links led to
 * it. Only a 64-bit hash is kept. A zeroed struct is empty, and it belongs to one thread.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct name_set {
    uint64_t *slots;
    size_t count, capacity;
};

void name_set_add(struct name_set *set, ino_t folder, const char *name);
bool name_set_has(const void *set, ino_t folder, const char *name);
void name_set_free(struct name_set *set);
