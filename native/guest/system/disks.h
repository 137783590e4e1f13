/* The jobs that mount, flush, grow and measure the guest's disks. They run on a job's thread. */
#pragma once

#include "jobs/job.h"

/* Makes /dev/vda the root of the whole agent. Unless it is to stay bare, also furnishes it. */
int disks_mount_root(struct job *job);
int disks_mount_drive(struct job *job);
int disks_flush(struct job *job);
int disks_grow_root(struct job *job);
/* Memory as well as the root disk. */
int disks_usage(struct job *job);
