/* The file system that FUSE shows: one flat folder in which each volume is a file, whose name is
 * its id and whose inode follows from that. Ids are never reused, so the page cache never shows
 * another volume's data. The session's user data is the context. Called by the server's threads. */
#ifndef AGENTENV_FUSE_FILES_H
#define AGENTENV_FUSE_FILES_H

#define FUSE_USE_VERSION 35
#include <fuse_lowlevel.h>

extern const struct fuse_lowlevel_ops fuse_files;

#endif
