/* What makes a restored guest itself: its clock, its random numbers and its name. Main thread. */
#pragma once

#include "channel/frame.h"
#include "system/system.h"

void identity_set_clock(uint64_t time_ns);
void identity_renew(const struct system *system, const struct greeting *greeting);
