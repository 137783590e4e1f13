#include "system/identity.h"

#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include <linux/random.h>

#include "base/util.h"

void identity_set_clock(uint64_t time_ns) {
    struct timespec now = {(time_t)(time_ns / 1000000000), (long)(time_ns % 1000000000)};
    clock_settime(CLOCK_REALTIME, &now);
}

static void reseed(int random, const struct greeting *greeting) {
    struct {
        int bits, size;
        uint8_t seed[sizeof greeting->seed];
    } entropy = {.bits = 8 * sizeof entropy.seed, .size = sizeof entropy.seed};
    memcpy(entropy.seed, greeting->seed, sizeof entropy.seed);
    /* Added entropy would wait in the pool for up to a minute without the second call. */
    if (ioctl(random, RNDADDENTROPY, &entropy) < 0 || ioctl(random, RNDRESEEDCRNG, 0) < 0)
        die("reseed the random number generator", -errno);
}

static void overwrite(int fd, const void *text, size_t size) {
    if (pwrite(fd, text, size, 0) == (ssize_t)size)
        (void)!ftruncate(fd, (off_t)size);
}

/* Replaces the agent's own line and keeps what commands have added. */
static void name_in_hosts(int hosts, const char *line, size_t line_size) {
    enum { LONGEST = 1 << 20, STEP = 4096 };
    static const char address[] = "127.0.1.1\t";
    struct buffer text = {0};
    ssize_t count;
    do {
        count = pread(hosts, buffer_reserve(&text, STEP), STEP, (off_t)text.size);
        text.size += count > 0 ? (size_t)count : 0;
    } while (count == STEP && text.size < LONGEST);
    if (text.size < LONGEST) {
        const uint8_t *data = buffer_data(&text), *end = memchr(data, '\n', text.size);
        if (end && text.size >= sizeof address && !memcmp(data, address, sizeof address - 1))
            buffer_consume(&text, (size_t)(end + 1 - data));
        struct buffer next = {0};
        buffer_append(&next, address, sizeof address - 1);
        buffer_append(&next, line, line_size);
        buffer_append(&next, buffer_data(&text), text.size);
        overwrite(hosts, buffer_data(&next), next.size);
        buffer_free(&next);
    }
    buffer_free(&text);
}

void identity_renew(const struct system *system, const struct greeting *greeting) {
    reseed(system->random, greeting);
    char line[sizeof greeting->id];
    size_t size = strlen(greeting->id);
    memcpy(line, greeting->id, sizeof line);
    line[size] = '\n';
    (void)!sethostname(line, size);
    overwrite(system->hostname, line, size + 1);
    name_in_hosts(system->hosts, line, size + 1);
}
