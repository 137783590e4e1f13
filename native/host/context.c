#include "context.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { BUCKETS = 4096, THREAD_STACK_BYTES = 1 << 20 };

struct context {
    int events;
    pthread_mutex_t sending;
    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t changed;
    bool closing, closed;
    bool awaited; /* by ae_close_now */
    unsigned busy;
    uint64_t last_id;
    struct object *buckets[BUCKETS];
};

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    pthread_attr_t attributes;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (!error && name)
        pthread_setname_np(*thread, name);
    return -error;
}

void context_emit(struct context *context, struct event event) {
    pthread_mutex_lock(&context->sending);
    for (size_t sent = 0; sent < sizeof event;) {
        ssize_t n = send(context->events, (char *)&event + sent, sizeof event - sent, MSG_NOSIGNAL);
        if (n < 0 && errno != EINTR && errno != ENOBUFS && errno != ENOMEM)
            break;
        sent += n > 0 ? n : 0;
    }
    pthread_mutex_unlock(&context->sending);
}

int64_t context_publish(struct context *context, void *pointer) {
    struct object *object = pointer;
    if (!object)
        return -ENOMEM;
    int64_t id = -ESHUTDOWN;
    pthread_mutex_lock(&context->lock);
    if (!context->closing) {
        object->id = ++context->last_id;
        id = (int64_t)object->id;
        object->next = context->buckets[id % BUCKETS];
        context->buckets[id % BUCKETS] = object;
    }
    pthread_mutex_unlock(&context->lock);
    if (id < 0)
        object_release(object);
    return id;
}

static struct object **find(struct context *context, uint64_t id) {
    struct object **link = &context->buckets[id % BUCKETS];
    while (*link && (*link)->id != id)
        link = &(*link)->next;
    return link;
}

void *context_get(struct context *context, uint64_t id, const struct object_type *type) {
    pthread_mutex_lock(&context->lock);
    struct object *object = *find(context, id);
    object = object && (!type || object->type == type) ? object_retain(object) : NULL;
    pthread_mutex_unlock(&context->lock);
    return object;
}

void context_forget(struct context *context, uint64_t id) {
    struct object *object = NULL;
    pthread_mutex_lock(&context->lock);
    struct object **link = find(context, id);
    if (*link && !context->closing) {
        object = *link;
        *link = object->next;
    }
    pthread_mutex_unlock(&context->lock);
    object_release(object);
}

bool context_enter(struct context *context) {
    pthread_mutex_lock(&context->lock);
    bool open = !context->closing;
    context->busy += open;
    pthread_mutex_unlock(&context->lock);
    return open;
}

void context_leave(struct context *context) {
    pthread_mutex_lock(&context->lock);
    if (--context->busy == 0)
        pthread_cond_broadcast(&context->changed);
    pthread_mutex_unlock(&context->lock);
}

/* A closing context's registry no longer changes, so it is walked without the lock. */
static void stop_objects(struct context *context, unsigned phase) {
    for (size_t i = 0; i < BUCKETS; i++)
        for (struct object *object = context->buckets[i]; object; object = object->next)
            if (object->type->stop && object->type->stop_phase == phase)
                object->type->stop(object);
}

static void tear_down(struct context *context) {
    pthread_mutex_lock(&context->lock);
    context->closing = true;
    pthread_mutex_unlock(&context->lock);

    /* A killed VMM exits only once its I/O is answered, so the transports outlast the jobs. */
    stop_objects(context, STOP_WORK);
    stop_objects(context, STOP_VOLUMES);
    pthread_mutex_lock(&context->lock);
    while (context->busy > 0)
        pthread_cond_wait(&context->changed, &context->lock);
    pthread_mutex_unlock(&context->lock);
    stop_objects(context, STOP_TRANSPORTS);

    for (size_t i = 0; i < BUCKETS; i++)
        while (context->buckets[i]) {
            struct object *object = context->buckets[i];
            context->buckets[i] = object->next;
            object_release(object);
        }
}

static void context_free(struct context *context) {
    close(context->events);
    pthread_mutex_destroy(&context->sending);
    pthread_mutex_destroy(&context->lock);
    pthread_cond_destroy(&context->changed);
    free(context);
}

static void *watch(void *argument) {
    struct context *context = argument;
    struct pollfd peer = {.fd = context->events, .events = POLLRDHUP};
    while (poll(&peer, 1, -1) < 1) {
    }
    tear_down(context);

    pthread_mutex_lock(&context->lock);
    context->closed = true;
    pthread_cond_broadcast(&context->changed);
    while (context->awaited)
        pthread_cond_wait(&context->changed, &context->lock);
    pthread_mutex_unlock(&context->lock);
    context_free(context);
    return NULL;
}

/* Gives the context, and in `events` the socket whose closing ends it; or NULL and -errno there.
 * TypeScript must not use the context after it has shut that socket. */
EXPORT struct context *ae_open(int *events) {
    int pair[2];
    struct context *context = calloc(1, sizeof *context);
    if (!context || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0) {
        *events = -errno;
        free(context);
        return NULL;
    }
    context->events = pair[1];
    pthread_mutex_init(&context->sending, NULL);
    pthread_mutex_init(&context->lock, NULL);
    pthread_cond_init(&context->changed, NULL);
    pthread_t thread;
    *events = thread_start(&thread, "ae-watch", watch, context);
    if (*events < 0) {
        close(pair[0]);
        context_free(context);
        return NULL;
    }
    pthread_detach(thread);
    *events = pair[0];
    return context;
}

/* For a process on its way out, whose event loop will not run again: blocks until all is gone. */
EXPORT void ae_close_now(struct context *context) {
    pthread_mutex_lock(&context->lock);
    context->awaited = true;
    shutdown(context->events, SHUT_RDWR);
    while (!context->closed)
        pthread_cond_wait(&context->changed, &context->lock);
    context->awaited = false;
    pthread_cond_broadcast(&context->changed);
    pthread_mutex_unlock(&context->lock);
}
