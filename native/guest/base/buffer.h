/*
 * A growing queue of bytes, and the little-endian fields that go into and come out of one.
 * A zeroed struct is empty. Each belongs to one thread.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct buffer {
    uint8_t *memory;
    size_t start, size, capacity;
};

static inline uint8_t *buffer_data(const struct buffer *buffer) {
    return buffer->memory + buffer->start;
}

/* Room for `size` bytes at the end. Add to buffer->size what was put there. May move the data. */
uint8_t *buffer_reserve(struct buffer *buffer, size_t size);
void buffer_append(struct buffer *buffer, const void *data, size_t size);
/* Drops bytes from the front. They stay readable until the next reserve. */
void buffer_consume(struct buffer *buffer, size_t size);
void buffer_free(struct buffer *buffer);

void put_u32(struct buffer *buffer, uint32_t value);
void put_u64(struct buffer *buffer, uint64_t value);
/* A length, the bytes and a NUL. */
void put_bytes(struct buffer *buffer, const void *data, size_t size);
void put_text(struct buffer *buffer, const char *text);

/* Reads fields from memory that it does not own. Past the end it gives zeros and sets `failed`. */
struct reader {
    const uint8_t *data;
    size_t size;
    bool failed;
};

uint32_t get_u32(struct reader *reader);
uint64_t get_u64(struct reader *reader);
const char *get_bytes(struct reader *reader, size_t *size);
const char *get_text(struct reader *reader);
