#include "plug.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/if_packet.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/un.h>
#include <unistd.h>

#include "control.h"

/* The process ends after one plug, which closes whatever it opened. */

static int hand_over(int fd, const char *command) {
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof(int))];
    } rights = {.header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), &fd, sizeof fd);
    struct iovec text = {(void *)command, strlen(command)};
    struct msghdr message = {
        .msg_iov = &text, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    return sendmsg(CONTROL_FD, &message, MSG_NOSIGNAL) < 0 ? -errno : 0;
}

int plug_stream(const char *path) {
    /* By way of a descriptor, since a socket's address holds only 107 bytes of a path. The folder
     * is the VMM's, so a link there must not lead to some other socket of the host's. */
    int file = open(path, O_PATH | O_NOFOLLOW);
    if (file < 0)
        return -errno;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d", file);
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) < 0)
        return -errno;
    return hand_over(fd, "stream\n");
}

static int open_namespace(const char *pid, const char *kind) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%s/ns/%s", pid, kind);
    return open(path, O_RDONLY);
}

static int join(const char *pid) {
    int user = open_namespace(pid, "user"), net = open_namespace(pid, "net");
    if (user < 0 || net < 0)
        return -errno;
    if (setns(net, CLONE_NEWNET) == 0)
        return 0;
    return setns(user, CLONE_NEWUSER) < 0 || setns(net, CLONE_NEWNET) < 0 ? -errno : 0;
}

/* Otherwise the host's kernel would greet the guest as an IPv6 neighbour. It may have no IPv6. */
static void silence(const char *name) {
    char path[128];
    snprintf(path, sizeof path, "/proc/sys/net/ipv6/conf/%s/disable_ipv6", name);
    int fd = open(path, O_WRONLY);
    if (fd >= 0)
        dprintf(fd, "1");
}

static int bring_up(int fd, const char *name) {
    struct ifreq request = {.ifr_mtu = LINK_MTU};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    if (ioctl(fd, SIOCSIFMTU, &request) < 0)
        return -errno;
    request.ifr_flags = IFF_UP | IFF_NOARP;
    return ioctl(fd, SIOCSIFFLAGS, &request) < 0 ? -errno : 0;
}

int plug_tap(const char *pid, const char *name) {
    int failed = join(pid);
    if (failed)
        return failed;
    int fd = socket(AF_PACKET, SOCK_RAW, 0), on = 1, room = (int)LINK_BACKLOG;
    if (fd < 0)
        return -errno;
    silence(name);
    failed = bring_up(fd, name);
    if (failed)
        return failed;
    if (setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof room) < 0)
        setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &room, sizeof room);
    struct sockaddr_ll address = {.sll_family = AF_PACKET,
                                  .sll_protocol = htons(ETH_P_ALL),
                                  .sll_ifindex = (int)if_nametoindex(name)};
    if (setsockopt(fd, SOL_PACKET, PACKET_VNET_HDR, &on, sizeof on) < 0 ||
        bind(fd, (struct sockaddr *)&address, sizeof address) < 0)
        return -errno;
    return hand_over(fd, "tap\n");
}
