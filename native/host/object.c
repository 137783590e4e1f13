#include "object.h"

#include <stdlib.h>

void *object_new(const struct object_type *type, size_t size) {
    struct object *object = calloc(1, size);
    if (object) {
        object->type = type;
        atomic_init(&object->references, 1);
    }
    return object;
}

void *object_retain(void *pointer) {
    struct object *object = pointer;
    if (object)
        atomic_fetch_add(&object->references, 1);
    return object;
}

void object_release(void *pointer) {
    struct object *object = pointer;
    if (!object || atomic_fetch_sub(&object->references, 1) != 1)
        return;
    if (object->type->destroy)
        object->type->destroy(object);
    free(object);
}
