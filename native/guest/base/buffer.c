#include "base/buffer.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

uint8_t *buffer_reserve(struct buffer *buffer, size_t size) {
    size_t needed = buffer->size + size;
    if (!buffer->memory || buffer->start + needed > buffer->capacity) {
        if (buffer->memory && buffer->start)
            memmove(buffer->memory, buffer_data(buffer), buffer->size);
        buffer->start = 0;
        /* Twice the need, so that moves to the front stay rare. */
        if (!buffer->memory || needed * 2 > buffer->capacity) {
            buffer->capacity = needed * 2 + 256;
            buffer->memory = reallocate(buffer->memory, buffer->capacity);
        }
    }
    return buffer_data(buffer) + buffer->size;
}

void buffer_append(struct buffer *buffer, const void *data, size_t size) {
    if (!size)
        return;
    memcpy(buffer_reserve(buffer, size), data, size);
    buffer->size += size;
}

void buffer_consume(struct buffer *buffer, size_t size) {
    buffer->size -= size;
    buffer->start = buffer->size ? buffer->start + size : 0;
}

void buffer_free(struct buffer *buffer) {
    free(buffer->memory);
    *buffer = (struct buffer){0};
}

void put_u32(struct buffer *buffer, uint32_t value) {
    buffer_append(buffer, &value, sizeof value);
}

void put_u64(struct buffer *buffer, uint64_t value) {
    buffer_append(buffer, &value, sizeof value);
}

void put_bytes(struct buffer *buffer, const void *data, size_t size) {
    put_u32(buffer, (uint32_t)size);
    buffer_append(buffer, data, size);
    buffer_append(buffer, "", 1);
}

void put_text(struct buffer *buffer, const char *text) {
    put_bytes(buffer, text, strlen(text));
}

static const uint8_t *take(struct reader *reader, size_t size) {
    if (reader->failed || size > reader->size) {
        reader->failed = true;
        return NULL;
    }
    const uint8_t *data = reader->data;
    reader->data += size;
    reader->size -= size;
    return data;
}

uint32_t get_u32(struct reader *reader) {
    uint32_t value = 0;
    const uint8_t *data = take(reader, sizeof value);
    if (data)
        memcpy(&value, data, sizeof value);
    return value;
}

uint64_t get_u64(struct reader *reader) {
    uint64_t low = get_u32(reader);
    return low | (uint64_t)get_u32(reader) << 32;
}

const char *get_bytes(struct reader *reader, size_t *size) {
    *size = get_u32(reader);
    const uint8_t *data = take(reader, *size + 1);
    if (data && data[*size] == '\0')
        return (const char *)data;
    reader->failed = true;
    *size = 0;
    return "";
}

const char *get_text(struct reader *reader) {
    size_t size;
    return get_bytes(reader, &size);
}
