import { vi } from "vitest";
import { abortable } from "../../src/common/abort.js";
import { deferred } from "../../src/common/async.js";
import { Layer } from "../../src/volume/layer.js";

type Copy = typeof Layer.copy;

/** Puts what `wrap` makes in the place of `Layer.copy`. Releasing undoes that, and opens the gate. */
function gateCopies(wrap: (copy: Copy, gate: Promise<void>) => Copy) {
  const gate = deferred();
  const wrapped = wrap(Layer.copy.bind(Layer), gate.promise);
  const spy = vi.spyOn(Layer, "copy").mockImplementation(wrapped);
  const release = () => {
    spy.mockRestore();
    gate.resolve();
  };
  return { release, [Symbol.dispose]: release };
}

/** Keeps background copies from starting, so that a test can act while a frozen VMM is needed. */
export function holdDrains() {
  return gateCopies((copy, gate) => async (space, ranges, size, options) => {
    if (options?.background) await abortable(gate, options.signal);
    return copy(space, ranges, size, options);
  });
}

/** Lets copies run, and keeps the news of each one that fails until it is released. */
export function holdFailedDrains() {
  const caught = deferred();
  const held = gateCopies(
    (copy, gate) => (space, ranges, size, options) =>
      copy(space, ranges, size, options).catch(async (error) => {
        caught.resolve();
        await gate;
        throw error;
      }),
  );
  return { ...held, caught: caught.promise };
}
