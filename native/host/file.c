#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

struct file {
    struct object object;
    atomic_int fd; /* -1 until a created file is first written; one writer at a time */
    _Atomic(struct object *) successor; /* once set, it is read in the file's place */
    char path[];
};

int read_fully(int fd, uint8_t *to, uint64_t offset, size_t length) {
    for (size_t done = 0; done < length;) {
        ssize_t n = pread(fd, to + done, length - done, (off_t)(offset + done));
        if (n <= 0)
            return n < 0 ? -errno : -ENODATA;
        done += n;
    }
    return 0;
}

int write_fully(int fd, const void *from, uint64_t offset, size_t length) {
    for (size_t done = 0; done < length;) {
        ssize_t n = pwrite(fd, (const uint8_t *)from + done, length - done, (off_t)(offset + done));
        if (n < 0)
            return -errno;
        done += n;
    }
    return 0;
}

static int file_read(struct object *object, uint8_t *to, uint64_t offset, size_t length,
                     struct stall *stall) {
    struct file *file = (struct file *)object;
    int error = read_fully(file->fd, to, offset, length);
    if (error && file->successor)
        return source_read(file->successor, to, offset, length, stall);
    return error ? source_stall(object, error, offset, length, stall) : 0;
}

static void file_destroy(struct object *object) {
    struct file *file = (struct file *)object;
    if (file->fd >= 0)
        close(file->fd);
    object_release(file->successor);
}

const struct object_type file_type = {.destroy = file_destroy, .read = file_read};

static int open_pinned(struct file *file, int flags) {
    int fd = open(file->path, flags | O_CLOEXEC | O_NONBLOCK, 0600);
    if (fd < 0)
        return -errno;
    /* A collector unlinks under an exclusive lock, so a pin that comes too late finds no links. */
    struct stat status;
    int error = flock(fd, LOCK_SH) < 0 || fstat(fd, &status) < 0 ? -errno : 0;
    if (!error && status.st_nlink == 0) // NOLINT(clang-analyzer-core.UndefinedBinaryOperatorResult)
        error = -ENOENT;
    if (error)
        close(fd);
    else
        file->fd = fd;
    return error;
}

int file_write(struct file *file, const uint8_t *from, uint64_t offset, size_t length) {
    int error = file->fd < 0 ? open_pinned(file, O_RDWR | O_CREAT | O_EXCL) : 0;
    return error ? error : write_fully(file->fd, from, offset, length);
}

void file_punch(struct file *file, uint64_t offset, uint64_t length) {
    fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)length);
}

int file_next_data(struct file *file, uint64_t from, uint64_t *start, uint64_t *end) {
    off_t data = lseek(file->fd, (off_t)from, SEEK_DATA);
    off_t hole = data < 0 ? -1 : lseek(file->fd, data, SEEK_HOLE);
    if (hole < 0)
        return errno == ENXIO ? 0 : -errno;
    *start = data;
    *end = hole;
    return 1;
}

static struct file *file_new(const struct call *call) {
    struct file *file = object_new(&file_type, sizeof *file + call->size + 1);
    if (file) {
        atomic_init(&file->fd, -1);
        memcpy(file->path, call->bytes, call->size);
    }
    return file;
}

/* Job. The path of a file to read. */
OPERATION(file_open) {
    struct file *file = file_new(call);
    int error = file ? open_pinned(file, O_RDONLY) : 0;
    if (error) {
        object_release(file);
        return error;
    }
    return context_publish(call->context, file);
}

/* Quick. The path of a file that does not exist yet. */
OPERATION(file_create) {
    return context_publish(call->context, file_new(call));
}

/* Job. [file, offset] and the bytes. */
OPERATION(file_write) {
    struct file *file = call_object(call, 0, &file_type);
    int error = file ? file_write(file, call->bytes, call_number(call, 1), call->size) : -EBADF;
    object_release(file);
    return error;
}

/* Job. [file, size]: cuts off what a failed write left past `size`, and syncs. */
OPERATION(file_sync) {
    struct file *file = call_object(call, 0, &file_type);
    if (!file)
        return -EBADF;
    bool failed = ftruncate(file->fd, (off_t)call_number(call, 1)) < 0 || fsync(file->fd) < 0;
    int error = failed ? -errno : 0;
    object_release(file);
    return error;
}

/* Job. [file, a source with the same bytes]: lets go of the file and its pin, once. The descriptor
 * stays valid for the threads that are using it, and from now on every read of it fails. */
OPERATION(file_redirect) {
    struct file *file = call_object(call, 0, &file_type);
    struct object *successor = call_source(call, 1);
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    int error = nothing < 0 ? -errno : !file || !successor || file->successor ? -EBADF : 0;
    if (!error && file) {
        file->successor = object_retain(successor);
        flock(file->fd, LOCK_UN);
        error = dup3(nothing, file->fd, O_CLOEXEC) < 0 ? -errno : 0;
    }
    if (nothing >= 0)
        close(nothing);
    object_release(successor);
    object_release(file);
    return error;
}

/* Quick, as it never waits. [descriptor, LOCK_SH, LOCK_EX or LOCK_UN] */
OPERATION(try_lock) {
    return flock((int)call_number(call, 0), (int)call_number(call, 1) | LOCK_NB) < 0 ? -errno : 0;
}
