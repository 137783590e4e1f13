export function quantile(values: readonly number[], share: number): number {
  const sorted = values.toSorted((a, b) => a - b);
  const at = share * (sorted.length - 1);
  const [below = NaN, above = NaN] = [sorted[Math.floor(at)], sorted[Math.ceil(at)]];
  return below + (above - below) * (at % 1);
}

export function median(values: readonly number[]): number {
  return quantile(values, 0.5);
}

/** The slope of the least-squares line. */
export function slope(points: readonly (readonly [x: number, y: number])[]): number {
  const mean = (axis: 0 | 1): number =>
    points.reduce((sum, each) => sum + each[axis], 0) / points.length;
  const [x0, y0] = [mean(0), mean(1)];
  const rise = points.reduce((sum, [x, y]) => sum + (x - x0) * (y - y0), 0);
  return rise / points.reduce((sum, [x]) => sum + (x - x0) ** 2, 0);
}

/** How many milliseconds `work` takes. */
export async function time(work: () => PromiseLike<unknown>): Promise<number> {
  const since = performance.now();
  await work();
  return performance.now() - since;
}

/** Takes each measure in turn, round after round, so that drift meets all alike. Gives the medians. */
export async function interleaved<Name extends string>(
  rounds: number,
  measures: Record<Name, () => Promise<number>>,
): Promise<Record<Name, number>> {
  const entries = Object.entries<() => Promise<number>>(measures);
  const samples = entries.map((): number[] => []);
  for (let round = 0; round < rounds; round++) {
    for (const [index, [, measure]] of entries.entries()) samples[index]?.push(await measure());
  }
  const medians = entries.map(([name], index) => [name, median(samples[index] ?? [])]);
  return Object.fromEntries(medians) as Record<Name, number>;
}
