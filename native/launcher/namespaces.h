/* Enters the user, mount and network namespaces that the plan asks for, and makes its tap. They
 * end with the program, so nothing is left to clear after a crash. */
#ifndef AGENTENV_NAMESPACES_H
#define AGENTENV_NAMESPACES_H

#include "plan.h"

int namespaces_enter(const struct plan *plan);

#endif
