/* The guest's network card and its connections. These block, so jobs and start-up call them. */
#pragma once

#include "jobs/job.h"

/* An `mtu` of 0 leaves it as it is. */
int network_set_link(const char *name, bool up, int mtu);

/* Gives eth0 its addresses, routes and name servers, or takes it down. Safe to repeat. */
int network_configure(struct job *job);

/* Aborts each TCP connection that leaves the guest by its card. */
int network_reset_connections(struct job *job);
