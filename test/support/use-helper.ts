import { createRequire } from "node:module";

/** Makes this process load another build of the C helper. It must not have loaded one yet. */
export function useHelper(path: string): void {
  const koffi = createRequire(import.meta.url)("koffi");
  const load = koffi.load;
  koffi.load = () => load(path);
}
