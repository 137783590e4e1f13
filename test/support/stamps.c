/* The guest's half of model.ts. Every word of a block follows from the block's place and stamp.
 *
 *   stamps write RAM_FROM RAM_COUNT RAM_STAMP DISK_FROM DISK_COUNT DISK_STAMP
 *   stamps read     prints each block's stamp in both files, or -1 for a block that fits none */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BLOCKS = 64, WORDS = 512, BLOCK = 8 * WORDS };

static _Alignas(BLOCK) uint64_t blocks[BLOCKS][WORDS];

/* Stamp 0 gives zeros, which layers store in another way. */
static uint64_t word(uint64_t stamp, uint64_t block, uint64_t index) {
    return stamp * (1 + 0x9e3779b97f4a7c16U * block * index + 2 * index);
}

static int stamp_run(int fd, char **run) {
    long from = strtol(run[0], NULL, 10), count = strtol(run[1], NULL, 10);
    uint64_t stamp = strtoull(run[2], NULL, 10);
    for (long block = from; block < from + count; block++)
        for (int index = 0; index < WORDS; index++)
            blocks[block][index] = word(stamp, block, index);
    return pwrite(fd, blocks[from], count * BLOCK, from * BLOCK) != count * BLOCK;
}

static int print_stamps(int fd) {
    if (pread(fd, blocks, sizeof blocks, 0) != sizeof blocks)
        return 1;
    for (int block = 0; block < BLOCKS; block++) {
        uint64_t stamp = blocks[block][0], wrong = 0;
        for (int index = 0; index < WORDS; index++)
            wrong |= blocks[block][index] ^ word(stamp, block, index);
        printf("%ld ", wrong ? -1 : (long)stamp);
    }
    return 0;
}

int main(int argc, char **argv) {
    /* The disk is written and read past the guest's cache, so that it is the disk that is checked.
     */
    int ram = open("/dev/shm/model", O_RDWR | O_CREAT, 0644);
    int disk = open("/model", O_RDWR | O_CREAT | O_DIRECT, 0644);
    if (argc == 8)
        return stamp_run(ram, argv + 2) || stamp_run(disk, argv + 5);
    return print_stamps(ram) || print_stamps(disk);
}
