/* Small helpers with no state. Any thread may call them. */
#pragma once

#include <errno.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - (offsetof(type, member))))

/* A system call's result, with a failure as -errno. */
static inline int checked(long result) {
    return result < 0 ? -errno : (int)result;
}

static inline size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

/* Says why on the console and exits, which makes the kernel panic. */
_Noreturn void die(const char *doing, int error);

/* Zeroed memory. PID 1 is never refused a small allocation, so a failure is fatal. */
void *allocate(size_t size);
void *reallocate(void *memory, size_t size);
char *copy_text(const char *text);

/* Closes *fd if it is open, and marks it closed. */
void close_fd(int *fd);

int write_all(int fd, const void *data, size_t size);

/* For the one-line files of /proc and /sys. read_text ends what it read with a NUL. */
int write_text(int dir, const char *path, const char *text);
int read_text(int dir, const char *path, char *text, size_t capacity);

/* The number that follows `key` in `text`, or 0. */
uint64_t number_after(const char *text, const char *key);

uint64_t monotonic_us(void);
