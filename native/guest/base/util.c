#include "base/util.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

void die(const char *doing, int error) {
    dprintf(STDERR_FILENO, "agentenv: cannot %s: %s\n", doing, strerror(-error));
    _exit(1);
}

void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory)
        die("allocate memory", -ENOMEM);
    return memory;
}

void *reallocate(void *memory, size_t size) {
    void *moved = realloc(memory, size);
    if (!moved)
        die("allocate memory", -ENOMEM);
    return moved;
}

char *copy_text(const char *text) {
    size_t size = strlen(text) + 1;
    return memcpy(allocate(size), text, size);
}

void close_fd(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

int write_all(int fd, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(fd, (const char *)data + done, size - done);
        if (count < 0 && errno == EINTR)
            continue;
        if (count <= 0)
            return count ? -errno : -EIO;
        done += (size_t)count;
    }
    return 0;
}

int write_text(int dir, const char *path, const char *text) {
    int fd = checked(openat(dir, path, O_WRONLY | O_CLOEXEC));
    if (fd < 0)
        return fd;
    int error = write_all(fd, text, strlen(text));
    close(fd);
    return error;
}

int read_text(int dir, const char *path, char *text, size_t capacity) {
    text[0] = '\0';
    int fd = checked(openat(dir, path, O_RDONLY | O_CLOEXEC));
    if (fd < 0)
        return fd;
    int count = checked(read(fd, text, capacity - 1));
    if (count > 0)
        text[count] = '\0';
    close(fd);
    return count;
}

uint64_t number_after(const char *text, const char *key) {
    const char *found = strstr(text, key);
    if (!found)
        return 0;
    uint64_t value = 0;
    for (found += strlen(key); *found == ' ';)
        found++;
    for (; *found >= '0' && *found <= '9'; found++)
        value = value * 10 + (uint64_t)(*found - '0');
    return value;
}

uint64_t monotonic_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}
