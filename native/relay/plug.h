/*
 * Opens a VMM's network card and sends the descriptor down CONTROL_FD, which here is the far end
 * of a relay's line. This runs as a short process of its own: the relay is confined, and there is
 * no way back out of a user namespace.
 */
#pragma once

int plug_stream(const char *path);

/* The tap `name` is in the network namespace of process `pid`. */
int plug_tap(const char *pid, const char *name);
