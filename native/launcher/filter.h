/* A seccomp filter beneath the one that a VMM installs itself. It refuses the calls that reach
 * other processes or the network, and those that could plant a link for the host process to follow.
 *
 * With `ram_as_stdin` it also keeps QEMU from changing the RAM file that clones share. QEMU opens
 * that file for writing although it maps it privately, and its balloon punches holes in it, which
 * drops those pages from the cache of every clone. No other file does it open with a bare O_RDWR
 * (file_ram_open in physmem.c). So that call is answered with 0, the descriptor on which the
 * launcher has opened the file to read, and fallocate on that descriptor succeeds without effect.
 * Disks have other descriptors, so their discards go through. */
#ifndef AGENTENV_FILTER_H
#define AGENTENV_FILTER_H

#include "plan.h"

int filter_install(const struct plan *plan);

#endif
