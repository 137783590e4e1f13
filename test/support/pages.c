/* A guest tool for tests and benchmarks, which writes incompressible pages quickly.
 *
 *   pages fill FILE MIB SEED [STRIDE]   writes every STRIDE-th page through a shared mapping
 *   pages disk FILE MIB SEED            writes past the guest's cache
 *   pages io FILE MIB read|write BYTES COUNT   past the cache; small blocks in random order
 *   pages sum FILE                      prints a checksum of all of it */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE_WORDS = 512, MIB = 1 << 20, MIB_PAGES = 256 };

static void fill(uint64_t *words, uint64_t pages, uint64_t stride, uint64_t *state) {
    uint64_t x = *state;
    for (uint64_t page = 0; page < pages; page += stride)
        for (int i = 0; i < PAGE_WORDS; i++) {
            x = x * 6364136223846793005U + 1442695040888963407U;
            words[page * PAGE_WORDS + i] = x ^ (x >> 32);
        }
    *state = x;
}

static int sum(int fd) {
    off_t size = lseek(fd, 0, SEEK_END);
    const uint64_t *words = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
    if (words == MAP_FAILED)
        return 1;
    uint64_t total = 0;
    for (off_t i = 0; i < size / 8; i++)
        total = total * 31 + words[i];
    return printf("%016" PRIx64 "\n", total) < 0;
}

static int transfer(const char *path, uint64_t mib, int writing, uint64_t bytes, uint64_t count) {
    static _Alignas(4096) uint64_t block[MIB / 8];
    uint64_t state = 1, blocks = mib * MIB / bytes;
    fill(block, bytes / 4096, 1, &state);
    int fd = open(path, O_RDWR | O_DIRECT);
    for (uint64_t i = 0; i < count; i++) {
        off_t at = (off_t)((bytes < MIB ? i * 40503 : i) % blocks * bytes);
        if ((writing ? pwrite(fd, block, bytes, at) : pread(fd, block, bytes, at)) !=
            (ssize_t)bytes)
            return 1;
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc == 3)
        return sum(open(argv[2], O_RDONLY));
    if (argc < 5)
        return 2;
    uint64_t mib = strtoull(argv[3], NULL, 10), state = strtoull(argv[4], NULL, 10);
    if (argc == 7)
        return transfer(argv[2], mib, strcmp(argv[4], "write") == 0, strtoull(argv[5], NULL, 10),
                        strtoull(argv[6], NULL, 10));
    if (strcmp(argv[1], "disk") == 0) {
        static _Alignas(4096) uint64_t block[MIB / 8];
        int fd = open(argv[2], O_WRONLY | O_CREAT | O_DIRECT, 0644);
        for (uint64_t i = 0; i < mib; i++) {
            fill(block, MIB_PAGES, 1, &state);
            if (write(fd, block, MIB) != MIB)
                return 1;
        }
        return 0;
    }
    int fd = open(argv[2], O_RDWR | O_CREAT, 0644);
    if (ftruncate(fd, (off_t)(mib * MIB)) < 0)
        return 1;
    uint64_t *words = mmap(NULL, mib * MIB, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (words == MAP_FAILED)
        return 1;
    fill(words, mib * MIB_PAGES, argc > 5 ? strtoull(argv[5], NULL, 10) : 1, &state);
    return 0;
}
