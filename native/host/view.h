/* A source that reads a table over another source, both of which can be replaced while it is being
 * read. That is how a frozen VMM gives way to a file, and a damaged file to a remote copy. */
#ifndef AGENTENV_VIEW_H
#define AGENTENV_VIEW_H

#include "table.h"

struct view;
extern const struct object_type view_type;

/* Retains both; either may be NULL. Returns once no read uses the old pair. Any thread. */
void view_set(struct view *view, struct table *table, struct object *below);

/* A lock whose writer is not starved by a stream of readers. A thread must not take it twice. */
void fair_lock_init(pthread_rwlock_t *lock);

#endif
