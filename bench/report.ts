export type Bound = { atMost: number } | { atLeast: number };

export interface Row {
  suite: string;
  name: string;
  value: number;
  unit: string;
  bound?: Bound;
  holds?: boolean;
}

function format(value: number): string {
  return Math.abs(value) >= 100 ? value.toFixed(0) : `${Number(value.toPrecision(3))}`;
}

/** What one suite measured. Rows are printed as they come, and kept for the JSON output. */
export class Report {
  readonly rows: Row[] = [];
  /** The VMM, accelerator and transport behind the figures. */
  ranOn = "";

  constructor(readonly suite: string) {}

  on({
    vmm,
    accelerator,
    transport,
  }: {
    vmm: string;
    accelerator: string;
    transport: string;
  }): void {
    this.ranOn = `${vmm}, ${accelerator}, ${transport}`;
    this.note(`on ${this.ranOn}`);
  }

  note(text: string): void {
    console.log(`  ${text}`);
  }

  figure(name: string, value: number, unit: string): void {
    this.rows.push({ suite: this.suite, name, value, unit });
    this.note(`${name.padEnd(72)} ${format(value).padStart(8)} ${unit}`);
  }

  /** A ratio within this run, and the bound that it is held to. */
  target(name: string, value: number, bound: Bound): void {
    const holds = "atMost" in bound ? value <= bound.atMost : value >= bound.atLeast;
    const wanted =
      "atMost" in bound ? `at most ${format(bound.atMost)}` : `at least ${format(bound.atLeast)}`;
    this.rows.push({ suite: this.suite, name, value, unit: "×", bound, holds });
    this.note(
      `${name.padEnd(72)} ${format(value).padStart(8)} ×  ${wanted}: ${holds ? "holds" : "MISSED"}`,
    );
  }
}

/** The default export of each file in suites/. `quick` asks for fewer and smaller runs. */
export type Suite = (report: Report, options: { quick: boolean }) => Promise<void>;
