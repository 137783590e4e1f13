#include "source.h"

#include <errno.h>
#include <string.h>

int source_read(struct object *source, uint8_t *to, uint64_t offset, size_t length,
                struct stall *stall) {
    if (source)
        return source->type->read(source, to, offset, length, stall);
    memset(to, 0, length);
    return 0;
}

int source_stall(const struct object *source, int error, uint64_t offset, uint64_t length,
                 struct stall *stall) {
    *stall = (struct stall){-error, source->id, offset, length};
    return error;
}

struct event stall_event(enum event_kind kind, uint64_t id, const struct stall *stall) {
    return (struct event){.kind = kind,
                          .id = (double)id,
                          .value = -stall->error,
                          .source = (double)stall->source,
                          .offset = (double)stall->offset,
                          .length = (double)stall->length};
}

struct object *call_source(const struct call *call, size_t index) {
    struct object *object = call_object(call, index, NULL);
    if (object && !object->type->read) {
        object_release(object);
        return NULL;
    }
    return object;
}

bool is_zero(const uint8_t *bytes, size_t length) {
    return length == 0 || (bytes[0] == 0 && memcmp(bytes, bytes + 1, length - 1) == 0);
}

/* Job. [source, offset, length]. Returns a buffer. */
OPERATION(source_read) {
    struct object *source = call_source(call, 0);
    struct buffer *buffer = buffer_new(call_number(call, 2));
    int64_t result = !source ? -EBADF : !buffer ? -ENOMEM : 0;
    if (result == 0)
        result = call_read(call, source, buffer->bytes, call_number(call, 1), buffer->size);
    if (result == 0)
        result = context_publish(call->context, object_retain(buffer));
    object_release(buffer);
    object_release(source);
    return result;
}
