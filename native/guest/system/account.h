/*
 * Users and groups, from the guest's /etc/passwd and /etc/group. Nothing here calls malloc, so a
 * new child may use it as well as any thread.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

struct account {
    uid_t uid;
    gid_t gid;
    gid_t groups[256];
    size_t group_count;
    char name[256], home[1024];
};

/* One of the two files, in memory. A missing file is an empty table. */
struct table {
    char *text;
    size_t size;
};

void table_load(struct table *table, const char *path);
void table_free(struct table *table);
/* The name with this id, or the id in digits. */
void table_name(const struct table *table, unsigned id, char *name, size_t capacity);

bool account_is_root(const char *user);

/* `user` is as in a Dockerfile: name or number, then perhaps a colon and a group. */
int account_find(const char *user, struct account *account);
