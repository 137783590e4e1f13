#include "jobs/name_set.h"

#include <stdlib.h>

#include "base/util.h"

/* Never 0, which marks a free slot. */
static uint64_t hash_of(ino_t folder, const char *name) {
    uint64_t hash = (folder + 1) * 0x9E3779B97F4A7C15;
    do {
        hash = (hash ^ (uint8_t)*name) * 0xFF51AFD7ED558CCD;
        hash ^= hash >> 32;
    } while (*name++);
    return hash ? hash : 1;
}

static uint64_t *slot_of(const struct name_set *set, uint64_t hash) {
    size_t at = hash & (set->capacity - 1);
    while (set->slots[at] && set->slots[at] != hash)
        at = (at + 1) & (set->capacity - 1);
    return &set->slots[at];
}

void name_set_add(struct name_set *set, ino_t folder, const char *name) {
    if (set->count * 2 >= set->capacity) {
        struct name_set old = *set;
        set->capacity = old.capacity ? old.capacity * 2 : 256;
        set->slots = allocate(set->capacity * sizeof *set->slots);
        for (size_t i = 0; i < old.capacity; i++)
            if (old.slots[i])
                *slot_of(set, old.slots[i]) = old.slots[i];
        free(old.slots);
    }
    uint64_t hash = hash_of(folder, name), *slot = slot_of(set, hash);
    set->count += !*slot;
    *slot = hash;
}

bool name_set_has(const void *set, ino_t folder, const char *name) {
    const struct name_set *names = set;
    return names->count && *slot_of(names, hash_of(folder, name));
}

void name_set_free(struct name_set *set) {
    free(set->slots);
}
