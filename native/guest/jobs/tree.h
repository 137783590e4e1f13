/*
 * Whole trees in and out, as a record for each entry and data records after each file. Both run
 * on a job's thread. Paths resolve as they would for a command, so they cannot leave the guest.
 */
#pragma once

#include "jobs/job.h"

int tree_apply(struct job *job);
int tree_read(struct job *job);
