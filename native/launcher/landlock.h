/* Landlock, which needs no privilege. It keeps signals within the program where the kernel can
 * (Linux 6.12), and keeps it to its own files if the plan has no mount namespace for that. */
#ifndef AGENTENV_LANDLOCK_H
#define AGENTENV_LANDLOCK_H

#include "plan.h"

int landlock_restrict(const struct plan *plan);

#endif
