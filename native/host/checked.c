/* SHA-256 by chunk: making a layer's sums, and a source that lets no byte through before its
 * chunk has matched them. */
#include "checked.h"

#include <errno.h>
#include <nettle/sha2.h>
#include <nettle/version.h>
#include <stdlib.h>
#include <string.h>

#include "source.h"

struct checked {
    struct object object;
    struct object *inner;
    uint64_t size, chunk_size;
    atomic_bool *passed; /* by chunk; NULL where the bytes can change, and every read is checked */
    uint8_t sums[];
};

void chunk_sum(const uint8_t *bytes, size_t length, uint8_t *sum) {
    struct sha256_ctx state;
    sha256_init(&state);
    sha256_update(&state, length, bytes);
#if NETTLE_VERSION_MAJOR >= 4
    sha256_digest(&state, sum);
#else
    sha256_digest(&state, SHA256_DIGEST_SIZE, sum);
#endif
}

static bool has_passed(const struct checked *checked, uint64_t offset) {
    return checked->passed && checked->passed[offset / checked->chunk_size];
}

/* Reads a part of one chunk, after checking the whole of it. */
static int check_chunk(struct checked *checked, uint8_t *to, uint64_t offset, size_t length,
                       struct stall *stall) {
    uint64_t index = offset / checked->chunk_size, start = index * checked->chunk_size;
    size_t whole = smaller(checked->chunk_size, checked->size - start);
    uint8_t *chunk = length == whole ? to : malloc(whole);
    int error = chunk ? source_read(checked->inner, chunk, start, whole, stall)
                      : source_stall(&checked->object, -ENOMEM, start, whole, stall);
    if (chunk && !error) {
        uint8_t sum[SHA256_DIGEST_SIZE];
        chunk_sum(chunk, whole, sum);
        if (memcmp(sum, checked->sums + index * sizeof sum, sizeof sum) != 0)
            error = source_stall(&checked->object, -EBADMSG, start, whole, stall);
        else if (checked->passed)
            checked->passed[index] = true;
    }
    if (chunk && chunk != to) {
        if (!error)
            memcpy(to, chunk + (offset - start), length);
        free(chunk);
    }
    return error;
}

static int checked_read(struct object *object, uint8_t *to, uint64_t offset, size_t length,
                        struct stall *stall) {
    struct checked *checked = (struct checked *)object;
    if (offset + length > checked->size)
        return source_stall(object, -ERANGE, offset, length, stall);
    int error = 0;
    for (size_t done = 0; !error && done < length;) {
        uint64_t at = offset + done;
        size_t step = smaller(length - done, checked->chunk_size - at % checked->chunk_size);
        if (has_passed(checked, at)) {
            while (done + step < length && has_passed(checked, at + step))
                step = smaller(length - done, step + checked->chunk_size);
            error = source_read(checked->inner, to + done, at, step, stall);
        } else {
            error = check_chunk(checked, to + done, at, step, stall);
        }
        done += step;
    }
    return error;
}

static void checked_destroy(struct object *object) {
    struct checked *checked = (struct checked *)object;
    object_release(checked->inner);
    free(checked->passed);
}

static const struct object_type checked_type = {.destroy = checked_destroy, .read = checked_read};

/* Job. [source, size, chunk size, check every read] and the sums. */
OPERATION(checked_new) {
    uint64_t size = call_number(call, 1), chunk_size = call_number(call, 2);
    uint64_t chunks = chunk_size ? (size + chunk_size - 1) / chunk_size : 0;
    if (chunks == 0 || call->size != chunks * SHA256_DIGEST_SIZE)
        return -EINVAL;
    struct checked *checked = object_new(&checked_type, sizeof *checked + call->size);
    if (!checked)
        return -ENOMEM;
    checked->inner = call_source(call, 0);
    checked->size = size;
    checked->chunk_size = chunk_size;
    checked->passed = call_number(call, 3) ? NULL : calloc(chunks, sizeof *checked->passed);
    memcpy(checked->sums, call->bytes, call->size);
    if (checked->inner)
        return context_publish(call->context, checked);
    object_release(checked);
    return -EBADF;
}

/* Job. [source, size, chunk size]. Returns a buffer of sums. */
OPERATION(source_sums) {
    uint64_t size = call_number(call, 1), chunk_size = call_number(call, 2);
    if (chunk_size == 0)
        return -EINVAL;
    struct object *source = call_source(call, 0);
    struct buffer *sums = buffer_new((size + chunk_size - 1) / chunk_size * SHA256_DIGEST_SIZE);
    uint8_t *chunk = malloc(chunk_size);
    int64_t result = !source ? -EBADF : !sums || !chunk ? -ENOMEM : 0;
    for (uint64_t at = 0; result == 0 && at < size; at += chunk_size) {
        size_t length = smaller(chunk_size, size - at);
        result = call_read(call, source, chunk, at, length);
        if (result == 0)
            chunk_sum(chunk, length, sums->bytes + at / chunk_size * SHA256_DIGEST_SIZE);
    }
    if (result == 0)
        result = context_publish(call->context, object_retain(sums));
    free(chunk);
    object_release(sums);
    object_release(source);
    return result;
}
