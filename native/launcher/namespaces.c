#include "namespaces.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

static int map_to_itself(const char *path, unsigned id) {
    char line[32];
    (void)snprintf(line, sizeof line, "%u %u 1", id, id);
    return write_setting(path, line);
}

static int enter_user_namespace(void) {
    uid_t user = geteuid();
    gid_t group = getegid();
    int error = unshare(CLONE_NEWUSER) < 0 ? -errno : write_setting("/proc/self/setgroups", "deny");
    if (!error)
        error = map_to_itself("/proc/self/uid_map", user);
    if (!error)
        error = map_to_itself("/proc/self/gid_map", group);
    errno = -error;
    return error ? cannot("make", "a user namespace") : 0;
}

/* Persistent and owned by the program's user, who can then attach to it without a capability. */
static int make_tap(const char *name, uid_t owner) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    (void)snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return cannot("open", "/dev/net/tun");
    if (ioctl(fd, TUNSETIFF, &request) < 0 || ioctl(fd, TUNSETOWNER, owner) < 0 ||
        ioctl(fd, TUNSETPERSIST, 1) < 0)
        return cannot("make the tap", name);
    close(fd);
    return 0;
}

int namespaces_enter(const struct plan *plan) {
    int error = plan->user_namespace ? enter_user_namespace() : 0;
    if (error)
        return error;
    if (plan->own_network && unshare(CLONE_NEWNET) < 0)
        return cannot("make", "a network namespace");
    if (plan->files == FILES_BY_MOUNTS && unshare(CLONE_NEWNS) < 0)
        return cannot("make", "a mount namespace");
    return plan->tap ? make_tap(plan->tap, plan->user ? plan->user : geteuid()) : 0;
}
