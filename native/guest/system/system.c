#include "system/system.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/util.h"
#include "system/modules.h"
#include "system/network.h"

static int must_open(const char *path, int flags) {
    int fd = open(path, flags | O_CLOEXEC, 0644);
    if (fd < 0)
        die(path, -errno);
    return fd;
}

static int mount_kernel_folder(const char *type, const char *path, const char *options) {
    mkdir(path, 0755);
    if (mount(type, path, type, MS_NOSUID, options) < 0)
        die(type, -errno);
    return must_open(path, O_RDONLY | O_DIRECTORY);
}

static void tune(const struct system *system) {
    static const char *const settings[][2] = {
        /* The address is given, so nothing need be probed for or waited on. */
        {"sys/net/ipv6/conf/default/accept_dad", "0"},
        {"sys/net/ipv6/conf/default/accept_ra", "0"},
        {"sys/net/ipv6/conf/eth0/accept_dad", "0"},
        {"sys/net/ipv6/conf/eth0/accept_ra", "0"},
        /* As in a container. */
        {"sys/net/ipv4/ip_unprivileged_port_start", "0"},
        {"sys/net/ipv4/ping_group_range", "0 2147483647"},
        {"sys/fs/inotify/max_user_instances", "1024"},
        {"sys/fs/inotify/max_user_watches", "524288"},
        /* A list of every task on a serial console would stall the guest at each OOM kill. */
        {"sys/vm/oom_dump_tasks", "0"},
        /* Each command has a cgroup for its share of the CPU. */
        {"sys/kernel/sched_autogroup_enabled", "0"},
    };
    for (size_t i = 0; i < COUNT(settings); i++)
        write_text(system->proc, settings[i][0], settings[i][1]);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){.rlim_cur = 65536, .rlim_max = 1 << 20});
}

static void fill_dev(struct system *system) {
    static const char *const links[][2] = {
        {"/proc/self/fd", "/dev/fd"},
        {"/proc/self/fd/0", "/dev/stdin"},
        {"/proc/self/fd/1", "/dev/stdout"},
        {"/proc/self/fd/2", "/dev/stderr"},
    };
    for (size_t i = 0; i < COUNT(links); i++)
        if (symlink(links[i][0], links[i][1]) < 0)
            die(links[i][1], -errno);
    system->null = must_open("/dev/null", O_RDWR);
    system->random = must_open("/dev/urandom", O_RDWR);
    mkdir(AGENT_DIR, 0755);
    system->hosts = must_open(AGENT_DIR "/hosts", O_RDWR | O_CREAT);
    system->hostname = must_open(AGENT_DIR "/hostname", O_RDWR | O_CREAT);
    system->resolver = must_open(AGENT_DIR "/resolv.conf", O_RDWR | O_CREAT);
    system->addresses = must_open(AGENT_DIR, O_RDWR | O_TMPFILE);
    dprintf(system->hosts, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n");
}

void system_start(struct system *system) {
    /* The kernel's threads keep the initramfs as their root, and so does the modprobe that they
     * run. */
    if (unshare(CLONE_FS) < 0 || (system->self = (int)syscall(SYS_pidfd_open, 1, 0)) < 0)
        die("part from the kernel's threads", -errno);
    umask(022);
    system->initramfs = must_open("/", O_RDONLY | O_DIRECTORY);
    system->root = must_open("/", O_RDONLY | O_DIRECTORY);
    close(mount_kernel_folder("devtmpfs", "/dev", "mode=755"));
    system->pts = mount_kernel_folder("devpts", "/dev/pts", "gid=5,mode=620,ptmxmode=666");
    system->proc = mount_kernel_folder("proc", "/proc", NULL);
    system->network = must_open("/proc/self/ns/net", O_RDONLY);
    close(mount_kernel_folder("sysfs", "/sys", NULL));
    system->cgroup = mount_kernel_folder("cgroup2", "/sys/fs/cgroup", NULL);
    char arguments[4096];
    read_text(system->proc, "cmdline", arguments, sizeof arguments);
    system->vsock = strstr(arguments, "agentenv.channel=vsock") != NULL;
    system->reclaim = allocate(sizeof *system->reclaim);
    fill_dev(system);
    modules_start(system);
    tune(system);
    int error = network_set_link("lo", true, 0);
    if (error)
        die("bring loopback up", error);
}
