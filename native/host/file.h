/* A host file as a source. The object owns the descriptor, and with it a shared flock that pins
 * the file against collection. Any thread may call these. */
#ifndef AGENTENV_FILE_H
#define AGENTENV_FILE_H

#include "source.h"

struct file;
extern const struct object_type file_type;

/* For files made by `file_create`, which come into being at the first write. 0 or -errno. */
int file_write(struct file *file, const uint8_t *from, uint64_t offset, size_t length);
/* Gives the space back where the file system can. */
void file_punch(struct file *file, uint64_t offset, uint64_t length);

/* Finds the first run of data from `from` on. Returns 1, 0 if there is none, or -errno. */
int file_next_data(struct file *file, uint64_t from, uint64_t *start, uint64_t *end);

/* Reads all of `length`, or fails; -ENODATA at the end of the file. */
int read_fully(int fd, uint8_t *to, uint64_t offset, size_t length);
int write_fully(int fd, const void *from, uint64_t offset, size_t length);

#endif
