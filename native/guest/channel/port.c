#include "channel/port.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

#include "base/util.h"
#include "protocol.h"

static int open_named_port(void) {
    DIR *ports = opendir("/sys/class/virtio-ports");
    if (!ports)
        return -errno;
    int fd = -ENOENT;
    for (struct dirent *port; fd < 0 && (port = readdir(ports));) {
        char path[300], name[32];
        snprintf(path, sizeof path, "%s/name", port->d_name);
        if (read_text(dirfd(ports), path, name, sizeof name) < 0 || strcmp(name, "agentenv\n") != 0)
            continue;
        snprintf(path, sizeof path, "/dev/%s", port->d_name);
        fd = checked(open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC));
    }
    closedir(ports);
    return fd;
}

int port_open_serial(void) {
    /* A port and its name arrive by control messages, some time after the driver has loaded. */
    enum { PAUSE_US = 5000, TRIES = 6000 };
    int fd = open_named_port();
    for (int i = 0; fd < 0 && i < TRIES; i++) {
        usleep(PAUSE_US);
        fd = open_named_port();
    }
    return fd;
}

int port_listen_vsock(void) {
    int fd = checked(socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return fd;
    struct sockaddr_vm address = {
        .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = VSOCK_PORT};
    if (bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 8) == 0)
        return fd;
    int error = -errno;
    close(fd);
    return error;
}

int port_accept_vsock(int listener) {
    struct sockaddr_vm peer = {0};
    socklen_t size = sizeof peer;
    int fd =
        checked(accept4(listener, (struct sockaddr *)&peer, &size, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (fd < 0 || peer.svm_cid == VMADDR_CID_HOST)
        return fd;
    close(fd);
    return -EPERM;
}
