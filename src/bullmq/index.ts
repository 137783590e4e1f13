/**
 * Rollouts across hosts, on a BullMQ queue.
 * @module agentenv/bullmq
 */
export type { QueueOptions } from "./connection.js";
export type { Rollout, RolloutTask } from "./group.js";
export { RolloutQueue, type GroupOptions, type RolloutResults } from "./queue.js";
export { RolloutWorker, type WorkerEvents, type WorkerOptions } from "./worker.js";
