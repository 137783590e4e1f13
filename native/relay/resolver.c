#include "resolver.h"

#include <errno.h>
#include <sys/eventfd.h>

#define THREAD_STACK ((size_t)256 * 1024)

int resolver_init(struct resolver *resolver) {
    pthread_mutex_init(&resolver->lock, NULL);
    for (size_t i = 0; i < RESOLVER_THREADS; i++) {
        resolver->threads[i].resolver = resolver;
        if (res_ninit(&resolver->threads[i].state) < 0)
            return -EIO;
    }
    resolver->wake = eventfd(0, EFD_NONBLOCK);
    return resolver->wake < 0 ? -errno : 0;
}

static struct lookup *pop(struct lookup **list) {
    struct lookup *first = *list;
    if (first)
        *list = first->next;
    return first;
}

static void append(struct lookup **list, struct lookup *lookup) {
    while (*list)
        list = &(*list)->next;
    lookup->next = NULL;
    *list = lookup;
}

static void *work(void *argument) {
    struct resolver_thread *thread = argument;
    struct resolver *resolver = thread->resolver;
    pthread_mutex_lock(&resolver->lock);
    for (struct lookup *lookup; (lookup = pop(&resolver->waiting));) {
        pthread_mutex_unlock(&resolver->lock);
        lookup->answer_size = res_nsend(&thread->state, lookup->question, lookup->question_size,
                                        lookup->answer, ANSWER_MAX);
        pthread_mutex_lock(&resolver->lock);
        append(&resolver->finished, lookup);
        eventfd_write(resolver->wake, 1);
    }
    thread->busy = false;
    pthread_mutex_unlock(&resolver->lock);
    return NULL;
}

/* With every thread busy, one of them will come to the new look-up. */
static int start_thread(struct resolver *resolver) {
    for (size_t i = 0; i < RESOLVER_THREADS; i++) {
        struct resolver_thread *thread = &resolver->threads[i];
        if (thread->busy)
            continue;
        pthread_t id;
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, THREAD_STACK);
        pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
        int failed = pthread_create(&id, &attributes, work, thread);
        pthread_attr_destroy(&attributes);
        thread->busy = !failed;
        return -failed;
    }
    return 0;
}

int resolver_ask(struct resolver *resolver, struct lookup *lookup) {
    if (resolver->pending == LOOKUPS_MAX)
        return -EBUSY;
    pthread_mutex_lock(&resolver->lock);
    int failed = start_thread(resolver);
    if (!failed) {
        append(&resolver->waiting, lookup);
        resolver->pending++;
    }
    pthread_mutex_unlock(&resolver->lock);
    return failed;
}

struct lookup *resolver_take(struct resolver *resolver) {
    eventfd_t count;
    eventfd_read(resolver->wake, &count);
    pthread_mutex_lock(&resolver->lock);
    struct lookup *lookup = pop(&resolver->finished);
    pthread_mutex_unlock(&resolver->lock);
    resolver->pending -= lookup != NULL;
    return lookup;
}
