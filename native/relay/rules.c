#include "rules.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static int add_range(struct rules *rules, const char *text) {
    struct range *ranges = reallocarray(rules->ranges, rules->range_count + 1, sizeof *ranges);
    if (!ranges)
        return -ENOMEM;
    rules->ranges = ranges;
    int failed = range_parse(&ranges[rules->range_count], text);
    rules->range_count += !failed;
    return failed;
}

int rules_add(struct rules *rules, const char *text) {
    if (strchr(text, '/'))
        return add_range(rules, text);
    char **names = reallocarray(rules->names, rules->name_count + 1, sizeof *names);
    if (!names)
        return -ENOMEM;
    rules->names = names;
    names[rules->name_count] = strdup(text);
    if (!names[rules->name_count])
        return -ENOMEM;
    rules->name_count++;
    return 0;
}

void rules_clear(struct rules *rules) {
    for (size_t i = 0; i < rules->name_count; i++)
        free(rules->names[i]);
    free(rules->names);
    free(rules->ranges);
    *rules = (struct rules){0};
}

int rules_match_address(const struct rules *rules, const struct address *address) {
    int bits = -1;
    for (size_t i = 0; i < rules->range_count; i++)
        if (rules->ranges[i].bits > bits && range_has(&rules->ranges[i], address))
            bits = rules->ranges[i].bits;
    return bits;
}

static bool ends_with(const char *name, const char *suffix) {
    size_t whole = strlen(name), end = strlen(suffix);
    return whole > end && strcmp(name + whole - end, suffix) == 0;
}

enum match rules_match_name(const struct rules *rules, const char *name) {
    enum match match = MATCH_NONE;
    for (size_t i = 0; i < rules->name_count; i++) {
        const char *rule = rules->names[i];
        if (rule[0] != '*' && strcmp(rule, name) == 0)
            return MATCH_EXACT;
        if (rule[0] == '*' && ends_with(name, rule + 1))
            match = MATCH_PATTERN;
    }
    return match;
}
