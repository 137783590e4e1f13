#include "landlock.h"

#include <fcntl.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* From Documentation/userspace-api/landlock.rst, as older headers lack much of it. */
enum { CREATE_RULESET = 444, ADD_RULE = 445, RESTRICT_SELF = 446 };
enum { ASK_VERSION = 1, PATH_BENEATH = 1 };
enum { VERSION_WITH_TRUNCATE = 3, VERSION_WITH_SCOPES = 6 };
enum { SCOPE_ABSTRACT_SOCKETS = 1 << 0, SCOPE_SIGNALS = 1 << 1 };
enum {
    EXECUTE = 1 << 0,
    WRITE_FILE = 1 << 1,
    READ_FILE = 1 << 2,
    READ_FOLDER = 1 << 3,
    FIRST_RIGHTS = (1 << 13) - 1,
    TRUNCATE = 1 << 14,
};
struct ruleset {
    uint64_t files, network, scopes;
};
struct __attribute__((packed)) rule {
    uint64_t allowed;
    int32_t fd;
};

static int allow(int ruleset, const char *path, uint64_t rights) {
    struct rule rule = {rights, open(path, O_PATH | O_CLOEXEC)};
    struct stat status;
    if (rule.fd < 0 || fstat(rule.fd, &status) < 0)
        return cannot("give a view of", path);
    if (!S_ISDIR(status.st_mode))
        rule.allowed &= EXECUTE | WRITE_FILE | READ_FILE;
    if (syscall(ADD_RULE, ruleset, PATH_BENEATH, &rule, 0) < 0)
        return cannot("give a view of", path);
    close(rule.fd);
    return 0;
}

static int allow_views(int ruleset, const struct plan *plan, uint64_t all) {
    int error = allow(ruleset, ".", all & ~(uint64_t)EXECUTE);
    for (size_t i = 0; !error && i < plan->view_count; i++) {
        uint64_t more = plan->views[i].kind == VIEW_WRITE ? WRITE_FILE : EXECUTE;
        error = allow(ruleset, plan->views[i].path, READ_FILE | READ_FOLDER | more);
    }
    return error;
}

int landlock_restrict(const struct plan *plan) {
    long version = syscall(CREATE_RULESET, NULL, 0, ASK_VERSION);
    struct ruleset handled = {0};
    if (version >= VERSION_WITH_SCOPES)
        handled.scopes = SCOPE_ABSTRACT_SOCKETS | SCOPE_SIGNALS;
    if (plan->files == FILES_BY_LANDLOCK)
        handled.files = FIRST_RIGHTS | (version >= VERSION_WITH_TRUNCATE ? TRUNCATE : 0);
    if (!handled.files && !handled.scopes)
        return 0;
    int ruleset = (int)syscall(CREATE_RULESET, &handled, sizeof handled, 0);
    if (ruleset < 0)
        return cannot("use", "Landlock");
    int error = handled.files ? allow_views(ruleset, plan, handled.files) : 0;
    if (!error && syscall(RESTRICT_SELF, ruleset, 0) < 0)
        error = cannot("use", "Landlock");
    close(ruleset);
    return error;
}
