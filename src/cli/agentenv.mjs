#!/usr/bin/env node
// The package's bin. It is not compiled, so that a copy which was never built can say so.
import { existsSync } from "node:fs";

const compiled = new URL("../../dist/cli/bin.js", import.meta.url);

if (existsSync(compiled)) {
  await import(compiled.href);
} else {
  console.error(
    'agentenv: This copy is not built. In a checkout, run "npm run build". From a git URL, install ' +
      'without --ignore-scripts, or install the file that "npm pack" makes in a clone.',
  );
  process.exitCode = 1;
}
