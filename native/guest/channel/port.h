/* Opens the device that leads to the host. Main thread. The caller owns the descriptors. */
#pragma once

/* The virtio-serial port named agentenv. Waits for the driver to announce it. */
int port_open_serial(void);
int port_listen_vsock(void);
/* The next connection, if it comes from the host. */
int port_accept_vsock(int listener);
