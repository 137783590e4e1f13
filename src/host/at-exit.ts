const steps = new Set<() => void>();

function runSteps(): void {
  for (const step of steps) {
    try {
      step();
    } catch {
      // No one is left to tell, and the next runtime reaps whatever remains.
    }
  }
}

/** Runs `step` when this process or worker exits. However many there are, they share a listener. */
export function atExit(step: () => void): Disposable {
  if (steps.size === 0) process.on("exit", runSteps);
  steps.add(step);
  return {
    [Symbol.dispose]: () => {
      if (steps.delete(step) && steps.size === 0) process.off("exit", runSteps);
    },
  };
}
