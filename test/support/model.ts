import { createHash } from "node:crypto";
import type { Sandbox } from "../../src/index.js";
import { sh } from "./guest-tools.js";

const BLOCK = 4096;
const BLOCKS = 64;
/** The disk is written and read past the guest's cache, so that it is the disk that is checked. */
const PLACES = {
  ram: { path: "/dev/shm/model", write: "", read: "" },
  disk: { path: "/model", write: "oflag=direct", read: "iflag=direct" },
};

/** What one file in a guest's memory, and one on its disk, should hold. It never changes. */
export class Model {
  private constructor(private readonly content: Record<keyof typeof PLACES, Buffer>) {}

  static async start(sandbox: Sandbox): Promise<Model> {
    await sh(sandbox, `truncate -s ${BLOCKS * BLOCK} ${PLACES.ram.path} ${PLACES.disk.path}`);
    return new Model({ ram: Buffer.alloc(BLOCKS * BLOCK), disk: Buffer.alloc(BLOCKS * BLOCK) });
  }

  static fromBytes(bytes: Buffer): Model {
    return new Model({
      ram: bytes.subarray(0, BLOCKS * BLOCK),
      disk: bytes.subarray(BLOCKS * BLOCK),
    });
  }

  toBytes(): Buffer {
    return Buffer.concat([this.content.ram, this.content.disk]);
  }

  /** Writes a run of blocks to each file, of text or of zeros, and gives the model after that. */
  async write(sandbox: Sandbox, random: (below: number) => number): Promise<Model> {
    const next = { ram: Buffer.from(this.content.ram), disk: Buffer.from(this.content.disk) };
    const commands = (["ram", "disk"] as const).map((place) => {
      const from = random(BLOCKS);
      const count = 1 + random(Math.min(16, BLOCKS - from));
      const word = random(5) === 0 ? null : `w${random(1e9)}`;
      next[place].fill(word ? `${word}\n` : 0, from * BLOCK, (from + count) * BLOCK);
      const { path, write } = PLACES[place];
      const dd = `dd of=${path} bs=${BLOCK} seek=${from} count=${count} iflag=fullblock conv=notrunc`;
      return word ? `yes ${word} | ${dd} ${write}` : `${dd} ${write} if=/dev/zero`;
    });
    await sh(sandbox, commands.join(" && "));
    return new Model(next);
  }

  /** Throws unless the guest agrees. */
  async check(sandbox: Sandbox): Promise<void> {
    const reads = Object.values(PLACES).map(
      ({ path, read }) => `dd if=${path} bs=64k ${read} | md5sum`,
    );
    const seen = (await sh(sandbox, reads.join("; "))).match(/\w{32}/g) ?? [];
    for (const [index, [place, bytes]] of Object.entries(this.content).entries()) {
      if (seen[index] === createHash("md5").update(bytes).digest("hex")) continue;
      throw new Error(`The ${place} of ${sandbox.id} differs from the model`);
    }
  }
}
