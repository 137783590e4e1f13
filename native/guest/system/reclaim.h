/* Frees cold page cache, which the balloon then reports to the host. */
#pragma once

#include "jobs/job.h"

/*
 * A job. Unless the cache is smaller than the request's number of bytes, it frees the clean pages
 * that nothing has used since the last such call, as far as the kernel can tell. Answers whether it
 * did look for any.
 */
int reclaim_cold_cache(struct job *job);
