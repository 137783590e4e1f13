/* The hash behind a layer's chunk sums. It keeps no state, and any thread may call it. */
#ifndef AGENTENV_CHECKED_H
#define AGENTENV_CHECKED_H

#include <stddef.h>
#include <stdint.h>

enum { SUM_BYTES = 32 };

void chunk_sum(const uint8_t *bytes, size_t length, uint8_t *sum);

#endif
