/*
 * DAMON's reclaim module does the work, but runs for one pass at a time: left on, it would keep
 * waking an idle guest and writing to its page descriptors. Since Linux 6.10 a pass marks each page
 * that was in use as idle, and frees those that it finds still marked (mm/damon/paddr.c).
 *
 * Ubuntu's kernels lack the module. In some others, such as 6.12.117, it runs and does nothing,
 * because mm/damon/reclaim.c loses its scheme. There the inactive list stands for the cold pages.
 */
#include "system/reclaim.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"

/* Its thread starts a pass with a second's wait. Stopped during that, it still finishes the pass.
 */
enum { START_US = 200000 };
/* The module's counters lag a pass behind, and a pass skips a region that it finds in use. */
enum { PASSES_UNTIL_COUNTED = 3 };

static const char *const SETTINGS[][2] = {
    {"sample_interval", "1000000"},
    {"aggr_interval", "1000000"},
    {"min_age", "0"},
    {"quota_ms", "0"},
    {"quota_sz", "0"},
    {"wmarks_high", "1000"},
    {"wmarks_mid", "1000"},
    {"wmarks_low", "0"},
    {"skip_anon", "Y"},
    {"monitor_region_start", "0"},
};

/* By itself DAMON covers only the largest range of RAM, which is also what 0 asks for. */
static uint64_t end_of_ram(int proc) {
    char text[8192], *rest = text;
    uint64_t end = 0;
    read_text(proc, "iomem", text, sizeof text);
    for (const char *line; (line = strsep(&rest, "\n"));) {
        const char *dash = strchr(line, '-');
        if (dash && strstr(dash, " : System RAM"))
            end = strtoull(dash + 1, NULL, 16) + 1;
    }
    return end;
}

/* -ENOENT if the module is missing, or has no effect. */
static int run_damon(const struct system *system) {
    int module = checked(openat(system->initramfs, "sys/module/damon_reclaim/parameters",
                                O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (module < 0)
        return module;
    char end[24], tried[24] = "";
    snprintf(end, sizeof end, "%" PRIu64, end_of_ram(system->proc));
    write_text(module, "monitor_region_end", end);
    for (size_t i = 0; i < COUNT(SETTINGS); i++)
        write_text(module, SETTINGS[i][0], SETTINGS[i][1]);
    int error = write_text(module, "enabled", "Y");
    if (!error) {
        usleep(START_US);
        error = write_text(module, "enabled", "N");
    }
    read_text(module, "nr_reclaim_tried_regions", tried, sizeof tried);
    close(module);
    return ++system->reclaim->passes >= PASSES_UNTIL_COUNTED && tried[0] == '0' ? -ENOENT : error;
}

static uint64_t clean_inactive_kib(int proc) {
    char memory[4096] = "";
    read_text(proc, "meminfo", memory, sizeof memory);
    uint64_t inactive = number_after(memory, "Inactive(file):");
    uint64_t dirty = number_after(memory, "Dirty:");
    return inactive > dirty ? inactive - dirty : 0;
}

/* The kernel takes the oldest pages of the list first. It gives EAGAIN if it finds too few. */
static int reclaim_inactive(const struct system *system, uint64_t most_kib) {
    uint64_t kib = clean_inactive_kib(system->proc);
    char size[24];
    snprintf(size, sizeof size, "%" PRIu64 "K", kib < most_kib ? kib : most_kib);
    int error = write_text(system->cgroup, "memory.reclaim", size);
    return error == -EAGAIN ? 0 : error;
}

static int run_pass(const struct system *system) {
    /* Under the multi-generational LRU a read leaves the mark (folio_mark_accessed in mm/swap.c),
     * so a file that is in constant use would seem cold. */
    write_text(system->initramfs, "sys/kernel/mm/lru_gen/enabled", "n");
    int error = run_damon(system);
    if (error == -ENOENT)
        error = reclaim_inactive(system, system->reclaim->inactive_kib);
    system->reclaim->inactive_kib = clean_inactive_kib(system->proc);
    return error;
}

int reclaim_cold_cache(struct job *job) {
    char memory[4096];
    int error = read_text(job->system->proc, "meminfo", memory, sizeof memory);
    if (error < 0)
        return error;
    uint64_t kib = number_after(memory, "Active(file):") + number_after(memory, "Inactive(file):");
    bool worthwhile = kib * 1024 >= get_u64(&job->request);
    if (worthwhile && (error = run_pass(job->system)))
        return error;
    size_t record = record_begin(&job->out, RECORD_ITEM);
    put_u32(&job->out, worthwhile);
    record_end(&job->out, record);
    return 0;
}
