/* What the reader and the writer of ZFile blocks share. Any thread may call it; it owns nothing. */
#ifndef AGENTENV_ZFILE_H
#define AGENTENV_ZFILE_H

#include <stddef.h>
#include <stdint.h>

enum { ALGORITHM_LZ4 = 1, ALGORITHM_ZSTD = 2, BLOCK_CRC_SEED = 100007, CRC_BYTES = 4 };

/* CRC-32C without the usual inversions, which is what the instruction computes. */
uint32_t crc32c(uint32_t seed, const uint8_t *bytes, size_t length);

#endif
