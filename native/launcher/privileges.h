/* Lowers the resource limits, becomes the user of the plan, and gives up every capability. */
#ifndef AGENTENV_PRIVILEGES_H
#define AGENTENV_PRIVILEGES_H

#include "plan.h"

int privileges_drop(const struct plan *plan);

#endif
