#include "confine.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <malloc.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stack.h"

/* libslirp reserves 256 KiB for each connection, and puts no bound on segments out of order. */
#define MEMORY_MAX ((rlim_t)SOCKETS_MAX * 320 * 1024)

static const int CALLS[] = {
    SYS_read,          SYS_write,       SYS_writev,       SYS_close,
    SYS_dup,           SYS_poll,        SYS_ppoll,        SYS_restart_syscall,
    SYS_connect,       SYS_shutdown,    SYS_sendto,       SYS_sendmsg,
    SYS_recvfrom,      SYS_recvmsg,     SYS_getsockopt,   SYS_setsockopt,
    SYS_getsockname,   SYS_getpeername, SYS_brk,          SYS_munmap,
    SYS_mremap,        SYS_madvise,     SYS_futex,        SYS_set_robust_list,
    SYS_rseq,          SYS_getrandom,   SYS_rt_sigaction, SYS_rt_sigprocmask,
    SYS_clock_gettime, SYS_exit,        SYS_exit_group,   SYS_rt_sigreturn,
    SYS_lseek,
};

/* Calls that are allowed when `argument & mask` is `value`. */
static const struct {
    int call;
    unsigned argument;
    uint64_t mask, value;
} CHECKED[] = {
    {SYS_socket, 0, UINT64_MAX, AF_INET}, {SYS_socket, 0, UINT64_MAX, AF_INET6},
    {SYS_ioctl, 1, UINT64_MAX, FIONREAD}, {SYS_fcntl, 1, UINT64_MAX, F_GETFL},
    {SYS_fcntl, 1, UINT64_MAX, F_SETFL},  {SYS_mmap, 2, PROT_EXEC, 0},
    {SYS_mprotect, 2, PROT_EXEC, 0},      {SYS_clone, 0, CLONE_THREAD, CLONE_THREAD},
};

static int filter_calls(void) {
    /* ENOSYS makes the C library fall back from clone3, whose flags a filter cannot read. */
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(ENOSYS));
    int failed = filter ? 0 : -ENOMEM;
    for (size_t i = 0; !failed && i < sizeof CALLS / sizeof *CALLS; i++)
        failed = seccomp_rule_add(filter, SCMP_ACT_ALLOW, CALLS[i], 0);
    for (size_t i = 0; !failed && i < sizeof CHECKED / sizeof *CHECKED; i++)
        failed = seccomp_rule_add(
            filter, SCMP_ACT_ALLOW, CHECKED[i].call, 1,
            SCMP_CMP(CHECKED[i].argument, SCMP_CMP_MASKED_EQ, CHECKED[i].mask, CHECKED[i].value));
    if (!failed)
        failed = seccomp_load(filter);
    seccomp_release(filter);
    return failed;
}

static int limit(int resource, rlim_t most) {
    struct rlimit now;
    if (getrlimit(resource, &now) < 0)
        return -errno;
    now.rlim_cur = now.rlim_max = most < now.rlim_max ? most : now.rlim_max;
    return setrlimit(resource, &now) < 0 ? -errno : 0;
}

int confine(void) {
    mallopt(M_ARENA_MAX, 1);
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    if (limit(RLIMIT_NOFILE, SOCKETS_MAX) < 0 || limit(RLIMIT_DATA, MEMORY_MAX) < 0 ||
        limit(RLIMIT_CORE, 0) < 0 || syscall(SYS_capset, &header, none) < 0)
        return -errno;
    return filter_calls();
}
