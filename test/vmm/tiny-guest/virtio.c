#include "virtio.h"

/* Registers, in words: section 4.2.2 of the virtio specification. */
enum {
    KIND = 0x08 / 4,
    FEATURES = 0x20 / 4,
    FEATURES_WORD = 0x24 / 4,
    SELECT = 0x30 / 4,
    SIZE = 0x38 / 4,
    READY = 0x44 / 4,
    NOTIFY = 0x50 / 4,
    STATUS = 0x70 / 4,
    DESCRIPTORS = 0x80 / 4,
    AVAILABLE = 0x90 / 4,
    USED = 0xa0 / 4,
};
enum { SEEN = 1, DRIVEN = 2, RUNNING = 4, AGREED = 8, DEVICE_WRITES = 2, VERSION_1 = 1 };

#define FIRST_DEVICE ((volatile uint32_t *)0xc0001000)

void virtio_start(uint32_t kind, uint32_t features, struct queue *queues, uint16_t count) {
    volatile uint32_t *device = FIRST_DEVICE;
    while (device[KIND] != kind)
        device += 1024;
    device[STATUS] = SEEN;
    device[STATUS] = SEEN | DRIVEN;
    for (uint32_t word = 0; word < 2; word++) {
        device[FEATURES_WORD] = word;
        device[FEATURES] = word ? VERSION_1 : features;
    }
    device[STATUS] = SEEN | DRIVEN | AGREED;
    for (uint16_t i = 0; i < count; i++) {
        queues[i].device = device;
        device[SELECT] = queues[i].number = i;
        device[SIZE] = QUEUE_SIZE;
        device[DESCRIPTORS] = (uintptr_t)queues[i].descriptors;
        device[AVAILABLE] = (uintptr_t)&queues[i].available;
        device[USED] = (uintptr_t)&queues[i].used;
        device[READY] = 1;
    }
    device[STATUS] = SEEN | DRIVEN | AGREED | RUNNING;
}

void virtio_offer(struct queue *queue, uint16_t id, uint64_t address, uint32_t length,
                  bool device_writes) {
    __asm__ volatile("" : : : "memory");
    queue->descriptors[id].address = address;
    queue->descriptors[id].length = length;
    queue->descriptors[id].flags = device_writes ? DEVICE_WRITES : 0;
    queue->available.ring[queue->available.index % QUEUE_SIZE] = id;
    queue->available.index++;
    queue->device[NOTIFY] = queue->number;
}

int virtio_take(struct queue *queue) {
    if (queue->taken == queue->used.index)
        return -1;
    __asm__ volatile("" : : : "memory");
    return (int)queue->used.ring[queue->taken++ % QUEUE_SIZE].id;
}
