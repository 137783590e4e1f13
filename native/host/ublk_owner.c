#include "ublk_owner.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ublk_control.h"

/* "ae" above 48 random bits, in a field that the kernel keeps for the server's own use. */
static uint64_t mark_of(uint64_t random) {
    return 0x6165ULL << 48 | random;
}

static void owner_destroy(struct object *object) {
    struct ublk_owner *owner = (struct ublk_owner *)object;
    if (owner->folder >= 0) {
        if (!owner->left_behind)
            rmdir(owner->path);
        flock(owner->folder, LOCK_UN);
        close(owner->folder);
    }
    if (owner->control >= 0)
        close(owner->control);
}

const struct object_type ublk_owner_type = {.destroy = owner_destroy};

/* -EAGAIN if a reaper took the folder before it was locked. */
static int make_folder(struct ublk_owner *owner) {
    if (mkdir(owner->path, 0700) < 0)
        return -errno;
    int folder = open(owner->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return errno == ENOENT ? -EAGAIN : -errno;
    if (flock(folder, LOCK_EX | LOCK_NB) < 0 || access(owner->path, F_OK) < 0) {
        close(folder);
        return -EAGAIN;
    }
    owner->folder = folder;
    return 0;
}

static int open_control(struct ublk_owner *owner) {
    owner->control = open("/dev/ublk-control", O_RDWR | O_CLOEXEC);
    if (owner->control < 0)
        return -errno;
    uint64_t features = 0;
    int error =
        ublk_control(owner->control, CONTROL_GET_FEATURES, NO_DEVICE, &features, sizeof features);
    if (error == -ENODEV || (!error && !(features & FEATURE_USER_COPY)))
        return -EOPNOTSUPP;
    return error;
}

/* Job. [48 random bits] and the folder to make. */
OPERATION(ublk_open) {
    struct ublk_owner *owner = object_new(&ublk_owner_type, sizeof *owner + call->size + 1);
    if (!owner)
        return -ENOMEM;
    memcpy(owner->path, call->bytes, call->size);
    owner->folder = -1;
    owner->mark = mark_of(call_number(call, 0));
    int error = open_control(owner);
    if (!error)
        error = make_folder(owner);
    if (!error)
        return context_publish(call->context, owner);
    object_release(owner);
    return error;
}

/* Job. [our owner, a device's number, a dead owner's random bits]. Deletes the device if it was
 * that owner's. The caller has locked its folder, so the number cannot pass to another meanwhile.
 */
OPERATION(ublk_reap) {
    struct ublk_owner *owner = call_object(call, 0, &ublk_owner_type);
    if (!owner)
        return -EBADF;
    uint32_t number = (uint32_t)call_number(call, 1);
    int error = ublk_control_delete_marked(owner->control, number, mark_of(call_number(call, 2)));
    object_release(owner);
    return error;
}
