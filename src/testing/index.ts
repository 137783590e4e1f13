/**
 * A prepared sandbox for every test, in Vitest and `node:test`.
 * @module agentenv/testing
 */
export type { NodeTestContext, VitestContext } from "./context.js";
export { sandboxFixture, type FixtureOptions, type SandboxFixture } from "./fixture.js";
