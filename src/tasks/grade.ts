import { ignore } from "../common/async.js";
import { Cleanup, dispose } from "../common/cleanup.js";
import { excuseGuest } from "../common/errors.js";
import { unwrap, type NetworkPolicy, type Sandbox } from "../index.js";
import * as artifacts from "./artifacts.js";
import { ignoreGuestFault } from "./commands.js";
import type { TestRun, Verifier } from "./definition.js";
import type { TaskStack } from "./stack.js";
import { temporaryFolder } from "./temporary-folder.js";

export interface GradeRequest {
  verifier: Verifier;
  /** The verifier's own environment, if it has one. */
  stack: TaskStack | undefined;
  /** The fork's policy. It keeps its source's unless given. */
  network: NetworkPolicy | undefined;
  /** If given, these folders are all that the fork's main service has of the agent's work. */
  clean: readonly string[] | undefined;
  artifactsTo: string | undefined;
  signal: AbortSignal | undefined;
}

/** Runs the tests in a fork, or in a new sandbox that gets the fork's artifacts. It needs one place. */
export async function runVerifier(source: Sandbox, request: GradeRequest): Promise<TestRun> {
  const { verifier, stack, network, clean, artifactsTo, signal } = request;
  const admission = { waitForCapacity: true, onBehalfOf: source.id, signal };
  await using resources = new Cleanup();
  // Before any other wait, so that a later call on the source cannot go first.
  const fork = resources.use(
    clean
      ? await unwrap(source.cleanCopy({ ...admission, network, folders: clean }))
      : await unwrap(source.fork({ ...admission, network })),
  );
  const staging = (stack ?? artifactsTo) ? resources.use(await temporaryFolder()).path : undefined;
  let sandbox = "children" in fork ? (fork.children[0] as Sandbox) : fork;
  const collected = await artifacts.collect(sandbox, verifier, staging, signal);
  if (artifactsTo) await artifacts.save(collected, artifactsTo);
  if (stack) {
    await dispose(fork);
    sandbox = resources.use(await stack.start(admission).catch(excuseGuest));
    await artifacts.upload(sandbox, collected, signal);
    await unwrap(sandbox.setNetwork(verifier.network, { signal }));
  }
  const saveLogs = async (): Promise<void> => {
    if (!artifactsTo || !staging) return;
    for (const path of verifier.logFolders) {
      const logs = { source: path, destination: path, exclude: [], service: null };
      const saved = await artifacts
        .download(sandbox, logs, staging, signal)
        .catch(ignoreGuestFault);
      await artifacts.save(saved ?? [], artifactsTo);
    }
  };
  // The logs matter most when the tests gave no reward. A failure to save them then comes second.
  const run = await verifier.run(sandbox, signal).catch(async (error: unknown) => {
    await saveLogs().catch(ignore);
    throw error;
  });
  await saveLogs();
  return run;
}
