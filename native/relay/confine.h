/* Limits what a guest gains by taking over its relay. Call it once, before any thread starts. */
#pragma once

/* Afterwards the process can open TCP, UDP and ping sockets, and no file, program or process. */
int confine(void);
