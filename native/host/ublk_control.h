/* Commands to /dev/ublk-control, whose descriptor the caller owns. They block, so they are for
 * jobs, and any number may run at once. Each returns 0 or -errno. */
#ifndef AGENTENV_UBLK_CONTROL_H
#define AGENTENV_UBLK_CONTROL_H

#include <liburing.h>

#include "ublk_abi.h"

#define NO_DEVICE UINT32_MAX

/* `buffer` may be NULL. */
int ublk_control(int control, uint32_t command, uint32_t device, void *buffer, uint16_t size);
/* Stops and deletes the device of that number, if there is one and it carries the mark. */
int ublk_control_delete_marked(int control, uint32_t device, uint64_t mark);

/* Fills in an entry of either size with a command for `fd`, and the payload that follows it. */
void ublk_prepare(struct io_uring_sqe *entry, int fd, uint32_t command, const void *payload,
                  size_t size);

#endif
