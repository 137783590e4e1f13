/* The jobs behind `sandbox.files`. Each reads its own request and runs on the job's thread. */
#pragma once

#include "jobs/job.h"

#define USER_XATTR "user."

int files_read(struct job *job);
int files_write(struct job *job);
int files_stat(struct job *job);
int files_list(struct job *job);
int files_mkdir(struct job *job);
int files_remove(struct job *job);
int files_rename(struct job *job);
/* Runs until the host leaves or the watched path is gone. */
int files_watch(struct job *job);
