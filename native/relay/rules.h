/* One list of a policy: ranges, names and "*.suffix" patterns. It owns its text. Main thread. */
#pragma once

#include <stddef.h>

#include "address.h"

struct rules {
    struct range *ranges;
    char **names;
    size_t range_count, name_count;
};

enum match { MATCH_NONE, MATCH_PATTERN, MATCH_EXACT };

/* `text` is "ADDRESS/BITS", or a name or pattern in lower case. */
int rules_add(struct rules *rules, const char *text);
void rules_clear(struct rules *rules);

/* The prefix length of the narrowest range that holds `address`, or -1. */
int rules_match_address(const struct rules *rules, const struct address *address);
enum match rules_match_name(const struct rules *rules, const char *name);
