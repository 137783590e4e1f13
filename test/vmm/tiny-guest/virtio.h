/* As much of virtio-mmio as a vsock and a balloon need. Buffer i is always descriptor i. */
#ifndef TINY_VIRTIO_H
#define TINY_VIRTIO_H

#include <stdbool.h>
#include <stdint.h>

enum { QUEUE_SIZE = 16 };

struct queue {
    _Alignas(16) volatile struct {
        uint64_t address;
        uint32_t length;
        uint16_t flags, next;
    } descriptors[QUEUE_SIZE];
    volatile struct { uint16_t flags, index, ring[QUEUE_SIZE], event; } available;
    _Alignas(4) volatile struct {
        uint16_t flags, index;
        struct {
            uint32_t id, length;
        } ring[QUEUE_SIZE];
        uint16_t event;
    } used;
    volatile uint32_t *device;
    uint16_t number, taken;
};

/* Finds the device of that kind, which must exist, and starts it. */
void virtio_start(uint32_t kind, uint32_t features, struct queue *queues, uint16_t count);
void virtio_offer(struct queue *queue, uint16_t id, uint64_t address, uint32_t length,
                  bool device_writes);
/* A buffer that the device has finished with, or -1. */
int virtio_take(struct queue *queue);

#endif
