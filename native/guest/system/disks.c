#include "system/disks.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/magic.h>

#include "base/util.h"
#include "jobs/paths.h"
#include "system/system_disk.h"

/* From linux/fs.h and linux/mount.h, which clash with sys/mount.h. */
#define FREEZE ((int)_IOWR('X', 119, int))
#define THAW ((int)_IOWR('X', 120, int))
enum { TREE_CLONE = 1, MOVE_FROM_FD = 4, MOVE_TO_FD = 0x40 };

/*
 * Deleted files give their space back. Reading a file writes nothing, and no thread fills unused
 * inode tables with zeros or reads ahead every block bitmap, all of which a layer would pay for.
 */
#define EXT4_OPTIONS "discard,noinit_itable,no_prefetch_block_bitmaps"

#define NEW_ROOT "/root"
/* Where the agent of a stack finds the root disk. src/guest/stack.ts has it too. */
#define STACK_ROOT_DISK "/root-disk"

int disks_bind(int dir, const char *from, const char *to) {
    int tree = checked(syscall(SYS_open_tree, dir, from, TREE_CLONE | O_CLOEXEC));
    if (tree < 0)
        return tree;
    int error = checked(syscall(SYS_move_mount, tree, "", AT_FDCWD, to, MOVE_FROM_FD));
    close(tree);
    return error;
}

static int mount_ext4(const char *device, const char *at) {
    int dir = open_folder(AT_FDCWD, at, true);
    if (dir < 0)
        return dir;
    close(dir);
    return checked(mount(device, at, "ext4", MS_NOATIME, EXT4_OPTIONS));
}

static int mount_root_disk(const struct system *system, const char *at) {
    int error = mount_ext4("/dev/vda", at);
    int root = error ? error : checked(open(at, O_RDONLY | O_CLOEXEC));
    if (root < 0)
        return root;
    dup3(root, system->root, O_CLOEXEC);
    return checked(close(root));
}

/* As switch_root does. After a plain chroot the kernel would refuse user namespaces. */
static int switch_root(void) {
    if (chdir(NEW_ROOT) < 0 || mount(".", "/", NULL, MS_MOVE, NULL) < 0 || chroot(".") < 0)
        return -errno;
    return checked(chdir("/"));
}

bool disks_hold_stack(const struct system *system) {
    struct stat own, disk;
    return !stat("/", &own) && !fstat(system->root, &disk) && own.st_dev != disk.st_dev;
}

static int make_mount_point(struct job *job, const char *path) {
    job_set_error_path(job, path);
    int dir = open_folder(AT_FDCWD, path, true);
    if (dir == -ENOTDIR && !unlink(path))
        dir = open_folder(AT_FDCWD, path, true);
    return dir < 0 ? dir : checked(close(dir));
}

/* Over the image's own file or link, which stays as it is on the disk. */
static void cover_in_etc(const char *name) {
    char from[64], to[64];
    snprintf(from, sizeof from, AGENT_DIR "/%s", name);
    snprintf(to, sizeof to, "/etc/%s", name);
    mknod(to, S_IFREG | 0644, 0);
    disks_bind(AT_FDCWD, from, to);
}

static int mount_system_folders(struct job *job) {
    static const struct {
        const char *type, *path, *options;
    } mounts[] = {
        {"proc", "/proc", NULL},
        {"sysfs", "/sys", NULL},
        {"cgroup2", "/sys/fs/cgroup", NULL},
        {"devtmpfs", "/dev", NULL},
        {"tmpfs", "/dev/shm", "mode=1777"},
    };
    for (size_t i = 0; i < COUNT(mounts); i++) {
        int error = make_mount_point(job, mounts[i].path);
        if (error)
            return error;
        if (mount(mounts[i].type, mounts[i].path, mounts[i].type, MS_NOSUID, mounts[i].options) < 0)
            return -errno;
    }
    /* A new devpts would be a separate instance, without the terminals that the agent opens. */
    job_set_error_path(job, "/dev/pts");
    int error = disks_bind(job->system->pts, ".", "/dev/pts");
    if (error)
        return error;
    if (mkdir("/tmp", 0755) == 0)
        chmod("/tmp", 01777);
    mkdir("/etc", 0755);
    cover_in_etc("hosts");
    cover_in_etc("hostname");
    cover_in_etc("resolv.conf");
    return 0;
}

int disks_mount_root(struct job *job) {
    bool bare = get_u32(&job->request);
    struct statfs root, proc;
    if (statfs("/", &root) < 0)
        return -errno;
    int error = 0;
    if (root.f_type != EXT4_SUPER_MAGIC && !(error = mount_root_disk(job->system, NEW_ROOT)))
        error = switch_root();
    if (error || bare || (!statfs("/proc", &proc) && proc.f_type == PROC_SUPER_MAGIC))
        return error;
    return mount_system_folders(job);
}

int disks_mount_stack(struct job *job) {
    int error = 0;
    for (int number = 2; !error && job->request.size; number++) {
        uint64_t offset = get_u64(&job->request), size = get_u64(&job->request);
        char device[DEVICE_PATH_SIZE], at[256];
        snprintf(at, sizeof at, NEW_ROOT "%s", get_text(&job->request));
        job_set_error_path(job, at + strlen(NEW_ROOT));
        if (!(error = system_disk_partition(number, offset, size, device)))
            error = mount_ext4(device, at);
    }
    if (error || (error = mount_root_disk(job->system, NEW_ROOT STACK_ROOT_DISK)) ||
        (error = switch_root()))
        return error;
    return mount_system_folders(job);
}

static int copy_mount_into(const struct service *service, const char *from, const char *at) {
    int tree = checked(syscall(SYS_open_tree, AT_FDCWD, from, TREE_CLONE | O_CLOEXEC));
    if (tree < 0)
        return tree;
    int dir = unshare(CLONE_FS) < 0 ? -errno : checked(setns(service->init, CLONE_NEWNS));
    if (!dir)
        dir = open_folder(AT_FDCWD, at, true);
    int error =
        dir < 0 ? dir
                : checked(syscall(SYS_move_mount, tree, "", dir, "", MOVE_FROM_FD | MOVE_TO_FD));
    close_fd(&dir);
    close(tree);
    return error;
}

static int mount_drive(uint32_t disk, const char *at, bool writable) {
    char device[16] = "/dev/vd", *letter = device + strlen(device);
    if (disk >= 26)
        *letter++ = (char)('a' + disk / 26 - 1);
    *letter = (char)('a' + disk % 26);
    /* The slot was empty when the kernel looked for partitions, and may be cached so. */
    int fd = checked(open(device, O_RDONLY | O_CLOEXEC));
    if (fd < 0)
        return fd;
    ioctl(fd, BLKFLSBUF, 0);
    close(fd);
    int dir = open_folder(AT_FDCWD, at, true);
    if (dir < 0)
        return dir;
    close(dir);
    return checked(writable ? mount(device, at, "ext4", MS_NOATIME, EXT4_OPTIONS)
                            : mount(device, at, "ext4", MS_RDONLY, "no_prefetch_block_bitmaps"));
}

int disks_mount_drive(struct job *job) {
    uint32_t disk = get_u32(&job->request) + 1;
    const char *at = get_text(&job->request);
    bool writable = get_u32(&job->request);
    const char *name = get_text(&job->request);
    if (!*name)
        return mount_drive(disk, at, writable);
    /* The host adds this path to the service's bundle. If the service runs already, it gets a copy.
     */
    char outside[32];
    snprintf(outside, sizeof outside, "/drives/%u", disk - 1);
    struct service service;
    bool running = !service_open(job->system, name, &service);
    int error = mount_drive(disk, outside, writable);
    if (!error && running)
        error = copy_mount_into(&service, outside, at);
    service_close(&service);
    return error;
}

void disks_end_all_processes(const struct system *system) {
    enum { PATIENCE_MS = 20000 };
    kill(-1, SIGKILL);
    struct pollfd events = {
        .fd = openat(system->cgroup, "agentenv/cgroup.events", O_RDONLY | O_CLOEXEC),
        .events = POLLPRI};
    char text[64] = {0};
    while (pread(events.fd, text, sizeof text - 1, 0) > 0 && number_after(text, "populated"))
        if (poll(&events, 1, PATIENCE_MS) == 0)
            break;
    close_fd(&events.fd);
}

int disks_flush(struct job *job) {
    bool final = get_u32(&job->request);
    if (final) {
        disks_end_all_processes(job->system);
        sync();
        /* Without a journal, only this marks the file system as clean. */
        const char *path = disks_hold_stack(job->system) ? STACK_ROOT_DISK : "/";
        if (mount(NULL, path, NULL, MS_REMOUNT | MS_RDONLY, NULL) == 0)
            return 0;
    }
    int root = job->system->root;
    sync();
    /* A freeze also waits for writers, and brings the superblock's counts up to date. */
    int error = checked(syncfs(root));
    if (!error && !(error = checked(ioctl(root, FREEZE, 0))) && !final)
        error = checked(ioctl(root, THAW, 0));
    return error;
}

/* Not from MemAvailable, which falls by up to 128 MiB while the balloon reports free pages. */
static uint64_t used_kib(const char *meminfo) {
    static const char *const uses[] = {
        "Active(anon):", "Inactive(anon):", "Unevictable:", "SUnreclaim:",
        "PageTables:",   "VmallocUsed:",    "Percpu:",      "Hugetlb:",
    };
    uint64_t sum = 0;
    for (size_t i = 0; i < COUNT(uses); i++)
        sum += number_after(meminfo, uses[i]);
    return sum;
}

int disks_usage(struct job *job) {
    char memory[4096];
    struct statfs disk;
    int count = read_text(job->system->proc, "meminfo", memory, sizeof memory);
    if (count < 0 || (count = checked(fstatfs(job->system->root, &disk))) < 0)
        return count;
    size_t record = record_begin(&job->out, RECORD_ITEM);
    put_u64(&job->out, used_kib(memory) * 1024);
    put_u64(&job->out, number_after(memory, "MemTotal:") * 1024);
    put_u64(&job->out, (disk.f_blocks - disk.f_bfree) * disk.f_bsize);
    put_u64(&job->out, disk.f_blocks * disk.f_bsize);
    record_end(&job->out, record);
    return 0;
}
