/* Acts on the kernel's cache of a block device that the host process serves, and so must not open.
 *
 *   agentenv-blockdev flush DEVICE    writes the dirty pages back
 *   agentenv-blockdev forget DEVICE   drops every page */
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* BLKFLSBUF spares pages that are mapped or being read. A change of block size truncates them. */
static int forget(int fd) {
    int usual = 0;
    if (ioctl(fd, BLKBSZGET, &usual) < 0)
        return -1;
    int other = usual == 512 ? 1024 : 512;
    return ioctl(fd, BLKBSZSET, &other) < 0 ? -1 : ioctl(fd, BLKBSZSET, &usual);
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    int fd = open(argv[2], O_RDONLY);
    if (fd >= 0 && (strcmp(argv[1], "forget") == 0 ? forget(fd) : fdatasync(fd)) == 0)
        return 0;
    (void)fprintf(stderr, "%s\n", strerror(errno));
    return 1;
}
