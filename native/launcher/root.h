/* Replaces the root, in a mount namespace of our own, by a read-only one that holds the working
 * folder, the views and a small /run in memory. */
#ifndef AGENTENV_ROOT_H
#define AGENTENV_ROOT_H

#include "plan.h"

int root_enter(const struct plan *plan);

#endif
