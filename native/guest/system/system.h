/*
 * What the agent holds of the machine. The descriptors lead to mounts in the initramfs, which the
 * root file system later hides, so nothing that a command unmounts takes them away. They never
 * change after system_start, and any thread may use them.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The agent's files in the guest. /dev is in memory, so they never reach a disk layer. */
#define AGENT_DIR "/dev/.agentenv"

/* What reclaim.c keeps between its passes. The host asks for one pass at a time. */
struct reclaim_history {
    unsigned passes;
    uint64_t inactive_kib; /* When the last pass ended. */
};

struct system {
    int pts, proc, cgroup, initramfs; /* Folders. */
    int root;    /* The initramfs too, until disks.c points this same number at the root disk. */
    int self;    /* A pidfd of the agent, which leads back to its pid namespace. */
    int network; /* Its network namespace. A pidfd would lead to the one that it is in now. */
    int null, random;
    int hosts, hostname, resolver; /* What is mounted over their namesakes in /etc. */
    int addresses;                 /* A file in memory, in which network.c notes the card's own. */
    bool vsock;
    struct reclaim_history *reclaim;
};

/* Mounts the kernel's file systems and loads the drivers. A failure is fatal. */
void system_start(struct system *system);
