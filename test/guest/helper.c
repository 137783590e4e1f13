/* What BusyBox lacks for these tests. It runs inside test guests only. */
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

/* Serves each client with a shell command, on the loopback address of one family. */
static int serve(int family, int port, const char *command) {
    struct sockaddr_in v4 = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 v6 = {AF_INET6, htons(port), 0, IN6ADDR_LOOPBACK_INIT};
    int fd = socket(family, SOCK_STREAM, 0);
    if (family == AF_INET ? bind(fd, (void *)&v4, sizeof v4) : bind(fd, (void *)&v6, sizeof v6))
        return 1;
    listen(fd, 64);
    if (fork())
        return 0;
    for (int client; (client = accept(fd, NULL, NULL)) >= 0; close(client)) {
        if (fork())
            continue;
        dup2(client, 0);
        dup2(client, 1);
        execl("/bin/sh", "sh", "-c", command, NULL);
    }
    return 1;
}

/* Borrows the agent's own descriptor for the channel, and writes noise to it. */
static int garble(void) {
    int agent = syscall(SYS_pidfd_open, 1, 0);
    for (int number = 3; number < 64; number++) {
        char path[64], target[256] = {0};
        struct sockaddr_storage peer = {0};
        snprintf(path, sizeof path, "/proc/1/fd/%d", number);
        int fd = syscall(SYS_pidfd_getfd, agent, number, 0);
        getpeername(fd, (void *)&peer, &(socklen_t){sizeof peer});
        if (readlink(path, target, 255) > 0 &&
            (strstr(target, "vport") || peer.ss_family == AF_VSOCK))
            return write(fd, "this is not a frame at all", 26) != 26;
    }
    return 1;
}

static int print_xattr(const char *path, const char *name) {
    unsigned char value[256];
    ssize_t size = lgetxattr(path, name, value, sizeof value);
    for (ssize_t i = 0; i < size; i++)
        printf("%02x", value[i]);
    return size < 0;
}

int main(int argc, char **argv) {
    if (argc == 5 && !strcmp(argv[1], "serve"))
        return serve(argv[2][0] == '6' ? AF_INET6 : AF_INET, atoi(argv[3]), argv[4]);
    if (argc == 4 && !strcmp(argv[1], "xattr"))
        return print_xattr(argv[2], argv[3]);
    if (!strcmp(argv[1], "garble"))
        return garble();
    while (!strcmp(argv[1], "hog")) {
        volatile char *memory = malloc(1 << 20);
        for (int at = 0; at < 1 << 20; at += 4096)
            memory[at] = 1;
    }
    if (!strcmp(argv[1], "bomb")) {
        while (fork() >= 0)
            ;
        puts("full");
        fflush(stdout);
        for (;;) {
            sleep(5);
            fork();
        }
    }
    return 2;
}
