#include "system/network.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>

#include "base/util.h"

#define CARD "eth0"

int network_set_link(const char *name, bool up, int mtu) {
    int fd = checked(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return fd;
    struct ifreq request = {.ifr_mtu = mtu};
    memcpy(request.ifr_name, name, strlen(name) + 1);
    /* A card that refuses this size still works with its own. */
    if (mtu)
        ioctl(fd, SIOCSIFMTU, &request);
    int error = checked(ioctl(fd, SIOCGIFFLAGS, &request));
    request.ifr_flags = (short)(up ? request.ifr_flags | IFF_UP : request.ifr_flags & ~IFF_UP);
    if (!error)
        error = checked(ioctl(fd, SIOCSIFFLAGS, &request));
    close(fd);
    return error;
}

struct addresses {
    uint8_t v4[4], v6[16];
};

struct message {
    struct nlmsghdr header;
    char body[240];
};

static void append(struct message *message, const void *data, size_t size) {
    memcpy((char *)message + message->header.nlmsg_len, data, size);
    message->header.nlmsg_len += NLMSG_ALIGN(size);
}

static void begin(struct message *message, uint16_t type, uint16_t flags, const void *body,
                  size_t size) {
    *message = (struct message){.header = {.nlmsg_len = NLMSG_HDRLEN,
                                           .nlmsg_type = type,
                                           .nlmsg_flags = NLM_F_REQUEST | flags}};
    append(message, body, size);
}

static void attribute(struct message *message, uint16_t type, const void *data, size_t size) {
    append(message, &(struct rtattr){.rta_len = (uint16_t)RTA_LENGTH(size), .rta_type = type},
           sizeof(struct rtattr));
    append(message, data, size);
}

/* Sends a request and reads to the end of the answer. A dump's items go to `items`, cut to size. */
static int exchange(int fd, const struct message *message, struct buffer *items, size_t item_size) {
    if (send(fd, message, message->header.nlmsg_len, 0) < 0)
        return -errno;
    for (;;) {
        _Alignas(struct nlmsghdr) char answer[16384];
        ssize_t size = recv(fd, answer, sizeof answer, 0);
        if (size <= 0)
            return size ? -errno : -EIO;
        for (ssize_t at = 0; at < size;) {
            const struct nlmsghdr *part = (const void *)(answer + at);
            if (part->nlmsg_type == NLMSG_ERROR || part->nlmsg_type == NLMSG_DONE)
                return *(const int *)NLMSG_DATA(part);
            if (items)
                buffer_append(items, NLMSG_DATA(part), item_size);
            at += NLMSG_ALIGN(part->nlmsg_len);
        }
    }
}

static int configure_family(int fd, uint32_t card, uint8_t family, struct reader *request,
                            uint8_t *address) {
    const uint16_t flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE;
    size_t size = family == AF_INET ? 4 : 16;
    uint8_t gateway[16];
    if (inet_pton(family, get_text(request), address) != 1 ||
        inet_pton(family, get_text(request), gateway) != 1)
        return -EINVAL;
    struct message message;
    struct ifaddrmsg own = {.ifa_family = family,
                            .ifa_prefixlen = (uint8_t)get_u32(request),
                            .ifa_flags = IFA_F_NODAD,
                            .ifa_index = card};
    begin(&message, RTM_NEWADDR, flags, &own, sizeof own);
    attribute(&message, IFA_LOCAL, address, size);
    attribute(&message, IFA_ADDRESS, address, size);
    int error = exchange(fd, &message, NULL, 0);
    if (error)
        return error;
    struct rtmsg route = {.rtm_family = family,
                          .rtm_table = RT_TABLE_MAIN,
                          .rtm_protocol = RTPROT_STATIC,
                          .rtm_type = RTN_UNICAST};
    begin(&message, RTM_NEWROUTE, flags, &route, sizeof route);
    attribute(&message, RTA_GATEWAY, gateway, size);
    attribute(&message, RTA_OIF, &card, sizeof card);
    return exchange(fd, &message, NULL, 0);
}

int network_configure(struct job *job) {
    bool up = get_u32(&job->request);
    int mtu = (int)get_u32(&job->request);
    size_t size;
    const char *resolver = get_bytes(&job->request, &size);
    if (pwrite(job->system->resolver, resolver, size, 0) < 0 ||
        ftruncate(job->system->resolver, (off_t)size) < 0)
        return -errno;
    int error = network_set_link(CARD, up, mtu);
    if (error || !up)
        return error;
    int fd = checked(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
    if (fd < 0)
        return fd;
    uint32_t card = if_nametoindex(CARD);
    struct addresses own = {0};
    error = configure_family(fd, card, AF_INET, &job->request, own.v4);
    /* A guest that has turned IPv6 off still gets IPv4. */
    if (!error && (error = configure_family(fd, card, AF_INET6, &job->request, own.v6)) == -EACCES)
        error = 0;
    if (!error && pwrite(job->system->addresses, &own, sizeof own, 0) < 0)
        error = -errno;
    close(fd);
    return error;
}

/* Connections over loopback, or over bridges that a command has made, have other addresses. */
static bool uses_card(const struct inet_diag_msg *connection, const struct addresses *card) {
    const struct inet_diag_sockid *id = &connection->id;
    struct in6_addr own;
    memcpy(&own, id->idiag_src, sizeof own);
    if (!memcmp(id->idiag_src, id->idiag_dst, sizeof own))
        return false;
    if (connection->idiag_family == AF_INET)
        return !memcmp(&own, card->v4, sizeof card->v4);
    return IN6_IS_ADDR_V4MAPPED(&own) ? !memcmp(own.s6_addr + 12, card->v4, sizeof card->v4)
                                      : !memcmp(&own, card->v6, sizeof card->v6);
}

static int reset_family(int fd, uint8_t family, const struct addresses *card) {
    struct inet_diag_req_v2 request = {.sdiag_family = family,
                                       .sdiag_protocol = IPPROTO_TCP,
                                       .idiag_states = 1 << TCP_ESTABLISHED | 1 << TCP_SYN_SENT |
                                                       1 << TCP_FIN_WAIT1 | 1 << TCP_FIN_WAIT2 |
                                                       1 << TCP_CLOSE_WAIT | 1 << TCP_LAST_ACK |
                                                       1 << TCP_CLOSING};
    struct message message;
    struct buffer found = {0};
    struct inet_diag_msg connection;
    begin(&message, SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, &request, sizeof request);
    int error = exchange(fd, &message, &found, sizeof connection);
    for (; !error && found.size; buffer_consume(&found, sizeof connection)) {
        memcpy(&connection, buffer_data(&found), sizeof connection);
        if (!uses_card(&connection, card))
            continue;
        request.id = connection.id;
        begin(&message, SOCK_DESTROY, NLM_F_ACK, &request, sizeof request);
        /* It may have closed by itself since the dump. */
        if ((error = exchange(fd, &message, NULL, 0)) == -ENOENT || error == -ESTALE)
            error = 0;
    }
    buffer_free(&found);
    return error;
}

int network_reset_connections(struct job *job) {
    struct addresses card;
    if (pread(job->system->addresses, &card, sizeof card, 0) != sizeof card)
        return 0;
    int fd = checked(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
    if (fd < 0)
        return fd;
    int error = reset_family(fd, AF_INET, &card);
    if (!error)
        error = reset_family(fd, AF_INET6, &card);
    close(fd);
    return error;
}
