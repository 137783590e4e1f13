/* Tells the host which parts of the root disk hold nothing. It runs on a job's thread. */
#pragma once

#include "jobs/job.h"

/* One item for each free range, in ascending order: its offset and length, in bytes. */
int free_space_list(struct job *job);
