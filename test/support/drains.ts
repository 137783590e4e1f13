import { vi } from "vitest";
import { abortable } from "../../src/common/abort.js";
import { deferred } from "../../src/common/async.js";
import { Layer } from "../../src/volume/layer.js";

/** Keeps background copies from starting, so that a test can act while a frozen VMM is needed. */
export function holdDrains() {
  const gate = deferred();
  const copy = Layer.copy.bind(Layer);
  const spy = vi.spyOn(Layer, "copy").mockImplementation(async (space, ranges, size, options) => {
    if (options?.background) await abortable(gate.promise, options.signal);
    return copy(space, ranges, size, options);
  });
  const release = () => {
    spy.mockRestore();
    gate.resolve();
  };
  return { release, [Symbol.dispose]: release };
}

/** Lets copies run, and keeps the news of each one that fails until it is released. */
export function holdFailedDrains() {
  const [caught, gate] = [deferred(), deferred()];
  const copy = Layer.copy.bind(Layer);
  const spy = vi.spyOn(Layer, "copy").mockImplementation((...args) =>
    copy(...args).catch(async (error) => {
      caught.resolve();
      await gate.promise;
      throw error;
    }),
  );
  const release = () => {
    spy.mockRestore();
    gate.resolve();
  };
  return { caught: caught.promise, release, [Symbol.dispose]: release };
}
