#include "ublk_control.h"

#include <errno.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

void ublk_prepare(struct io_uring_sqe *entry, int fd, uint32_t command, const void *payload,
                  size_t size) {
    memset(entry, 0, sizeof *entry);
    entry->opcode = IORING_OP_URING_CMD;
    entry->fd = fd;
    entry->cmd_op = command;
    memcpy((char *)entry + offsetof(struct io_uring_sqe, cmd), payload, size);
}

/* A ring for each command costs little beside the command, and leaves nothing to share. */
static int submit(int control, uint32_t command, const struct ublksrv_ctrl_cmd *header,
                  struct __kernel_timespec *patience) {
    struct io_uring ring;
    int result = io_uring_queue_init(1, &ring, IORING_SETUP_SQE128);
    if (result < 0)
        return result;
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring);
    if (entry)
        ublk_prepare(entry, control, command, header, sizeof *header);
    result = entry ? io_uring_submit(&ring) : -EBUSY;
    if (result > 0) {
        struct io_uring_cqe *answer;
        while ((result = io_uring_wait_cqe_timeout(&ring, &answer, patience)) == -EINTR) {
        }
        result = result < 0 ? result : answer->res;
    }
    io_uring_queue_exit(&ring);
    return result;
}

int ublk_control(int control, uint32_t command, uint32_t device, void *buffer, uint16_t size) {
    struct ublksrv_ctrl_cmd header = {
        .dev_id = device, .queue_id = UINT16_MAX, .len = size, .addr = (uintptr_t)buffer};
    if (command == CONTROL_START)
        header.data[0] = getpid();
    return submit(control, command, &header, NULL);
}

int ublk_control_delete_marked(int control, uint32_t device, uint64_t mark) {
    struct ublksrv_ctrl_dev_info info = {0};
    int result = ublk_control(control, CONTROL_GET_INFO, device, &info, sizeof info);
    /* EINVAL is an unprivileged device, never ours, which wants its path in the command. */
    if (result < 0 || info.ublksrv_flags != mark)
        return result == -ENODEV || result == -EINVAL ? 0 : result;
    ublk_control(control, CONTROL_STOP, device, NULL, 0);

    struct ublksrv_ctrl_cmd header = {.dev_id = device, .queue_id = UINT16_MAX};
    result = submit(control, CONTROL_DELETE_ASYNC, &header, NULL);
    if (result == 0 || result == -ENODEV)
        return 0;
    /* The older command removes the device, and then waits for strangers to close it. */
    result = submit(control, CONTROL_DELETE, &header, &(struct __kernel_timespec){.tv_sec = 2});
    return result == -ETIME || result == -ENODEV ? 0 : result;
}
