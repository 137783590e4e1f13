#include "view.h"

#include <errno.h>

struct view {
    struct object object;
    pthread_rwlock_t lock;
    struct table *table;
    struct object *below;
};

void fair_lock_init(pthread_rwlock_t *lock) {
    pthread_rwlockattr_t attributes;
    pthread_rwlockattr_init(&attributes);
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(lock, &attributes);
    pthread_rwlockattr_destroy(&attributes);
}

static int view_read(struct object *object, uint8_t *to, uint64_t offset, size_t length,
                     struct stall *stall) {
    struct view *view = (struct view *)object;
    pthread_rwlock_rdlock(&view->lock);
    int error = view->table ? table_read_over(view->table, view->below, to, offset, length, stall)
                            : source_read(view->below, to, offset, length, stall);
    pthread_rwlock_unlock(&view->lock);
    return error;
}

void view_set(struct view *view, struct table *table, struct object *below) {
    pthread_rwlock_wrlock(&view->lock);
    struct table *old_table = view->table;
    struct object *old_below = view->below;
    view->table = object_retain(table);
    view->below = object_retain(below);
    pthread_rwlock_unlock(&view->lock);
    object_release(old_table);
    object_release(old_below);
}

static void view_destroy(struct object *object) {
    struct view *view = (struct view *)object;
    object_release(view->table);
    object_release(view->below);
    pthread_rwlock_destroy(&view->lock);
}

const struct object_type view_type = {.destroy = view_destroy, .read = view_read};

/* An id that is not 0 must be found: reading zeros in its place would be reading wrong data. */
static int set_from(struct view *view, const struct call *call) {
    struct table *table = call_object(call, 0, &table_type);
    struct object *below = call_source(call, 1);
    bool found = view && !table == !call_number(call, 0) && !below == !call_number(call, 1);
    if (found)
        view_set(view, table, below);
    object_release(table);
    object_release(below);
    return found ? 0 : -EBADF;
}

/* Quick. [table or 0, source below or 0] */
OPERATION(view_new) {
    struct view *view = object_new(&view_type, sizeof *view);
    if (!view)
        return -ENOMEM;
    fair_lock_init(&view->lock);
    int error = set_from(view, call);
    if (!error)
        return context_publish(call->context, view);
    object_release(view);
    return error;
}

/* Job. [table or 0, source below or 0, view] */
OPERATION(view_set) {
    struct view *view = call_object(call, 2, &view_type);
    int error = set_from(view, call);
    object_release(view);
    return error;
}
