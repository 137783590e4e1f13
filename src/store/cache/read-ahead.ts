/** How many sequential readers of one blob are told apart. */
const STREAMS = 16;

/** Guesses from the misses in a blob how far its readers will go on. All counts are of blocks. */
export class ReadAhead {
  /** By the block at which a stream would miss next: how many it has been given in a row. */
  readonly #streams = new Map<number, number>();

  /** How many blocks to fetch beyond a miss from `first` up to `end`. A lone miss gets none. */
  after(first: number, end: number, most: number): number {
    const run = this.#streams.get(first) ?? 0;
    this.#streams.delete(first);
    const ahead = Math.min(run, most);
    this.#streams.set(end + ahead, run + end - first + ahead);
    const [oldest] = this.#streams.keys();
    if (oldest !== undefined && this.#streams.size > STREAMS) this.#streams.delete(oldest);
    return ahead;
  }
}
