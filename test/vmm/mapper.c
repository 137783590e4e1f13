/* Maps a file as a VMM maps RAM, changes some of it in each way that a VMM can, and waits. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, HALF_GIB_PAGES = 131072 };

int main(int argc, char **argv) {
    int fd = open(argv[argc - 1], O_RDONLY);
    size_t size = lseek(fd, 0, SEEK_END);
    volatile char(*pages)[PAGE] = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    if (pages == MAP_FAILED || puts("mapped") < 0 || fflush(stdout) || read(3, &fd, 1) != 1)
        return 1;
    pages[1][0] = (char)(pages[2][0] + 1);
    /* More runs than one call of the ioctl returns, and one across two parts of the scan. */
    for (int page = 1000; page < 21000; page += 2)
        pages[page][0] = 2;
    pages[HALF_GIB_PAGES - 1][0] = pages[HALF_GIB_PAGES][0] = 3;
    /* As Firecracker's balloon does. */
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (mmap((void *)pages[10], 4 * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED)
        return 1;
    pages[11][0] = 4;
    return puts("changed") < 0 || fflush(stdout) || pause();
}
