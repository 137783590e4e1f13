/* What Linux 6.5 added to <linux/ublk_cmd.h>, under names of our own, since Debian 12's header is
 * that of 6.1. Commands are encoded like ioctls; some kernels refuse the bare numbers. */
#ifndef AGENTENV_UBLK_ABI_H
#define AGENTENV_UBLK_ABI_H

#include <linux/ioctl.h>
#include <linux/ublk_cmd.h>
#include <stdint.h>

#define CONTROL_GET_INFO _IOR('u', UBLK_CMD_GET_DEV_INFO, struct ublksrv_ctrl_cmd)
#define CONTROL_ADD _IOWR('u', UBLK_CMD_ADD_DEV, struct ublksrv_ctrl_cmd)
#define CONTROL_DELETE _IOWR('u', UBLK_CMD_DEL_DEV, struct ublksrv_ctrl_cmd)
#define CONTROL_START _IOWR('u', UBLK_CMD_START_DEV, struct ublksrv_ctrl_cmd)
#define CONTROL_STOP _IOWR('u', UBLK_CMD_STOP_DEV, struct ublksrv_ctrl_cmd)
#define CONTROL_SET_PARAMS _IOWR('u', UBLK_CMD_SET_PARAMS, struct ublksrv_ctrl_cmd)
#define CONTROL_GET_PARAMS _IOR('u', UBLK_CMD_GET_PARAMS, struct ublksrv_ctrl_cmd)
#define CONTROL_GET_FEATURES _IOR('u', 0x13, struct ublksrv_ctrl_cmd)
#define CONTROL_DELETE_ASYNC _IOR('u', 0x14, struct ublksrv_ctrl_cmd) /* from 6.9 */

#define QUEUE_FETCH _IOWR('u', UBLK_IO_FETCH_REQ, struct ublksrv_io_cmd)
#define QUEUE_COMMIT_AND_FETCH _IOWR('u', UBLK_IO_COMMIT_AND_FETCH_REQ, struct ublksrv_io_cmd)

/* A request's data is read from or written to the character device, at this position. */
#define FEATURE_USER_COPY (1ULL << 7)
#define DATA_POSITION(queue, tag)                                                                  \
    ((int64_t)UBLKSRV_IO_BUF_OFFSET + ((int64_t)(queue) << 41) + ((int64_t)(tag) << 25))

/* The start of `struct ublk_params`. */
struct device_params {
    uint32_t length, types;
    struct ublk_param_basic basic;
    struct ublk_param_discard discard;
    uint32_t char_major, char_minor, disk_major, disk_minor;
};

#endif
