import { join } from "node:path";
import type { Command } from "commander";
import { Template, unwrap, type ImageOptions, type TemplateOptions } from "../../index.js";
import { addMachineFlags, addNetworkFlags, machineOf, networkOf } from "../flags.js";
import type { MachineFlags, NetworkFlags } from "../flags.js";
import { listing, snapshotItem } from "../items.js";
import { inSession, type Session } from "../session.js";
import { variable } from "../values.js";

interface PullFlags extends MachineFlags {
  allowHttp?: boolean;
}

interface BuildFlags extends PullFlags, NetworkFlags {
  file?: string;
  buildArg?: Record<string, string>;
  target?: string;
  pull?: boolean;
}

async function optionsOf(
  session: Session,
  flags: PullFlags,
): Promise<TemplateOptions & ImageOptions> {
  const { onProgress } = session;
  return { ...machineOf(flags), ...(await session.here()), allowHttp: flags.allowHttp, onProgress };
}

async function pull(session: Session, image: string, flags: PullFlags): Promise<void> {
  const options = { ...(await optionsOf(session, flags)), pull: true };
  session.print(listing(snapshotItem(await unwrap(Template.fromImage(image, options)))));
}

async function build(session: Session, context: string, flags: BuildFlags): Promise<void> {
  const template = await unwrap(
    Template.fromDockerfile(flags.file ?? join(context, "Dockerfile"), {
      ...(await optionsOf(session, flags)),
      context,
      args: flags.buildArg,
      target: flags.target,
      pull: flags.pull,
      network: networkOf(flags),
      onOutput: (text) => session.relay(text),
    }),
  );
  session.print(listing(snapshotItem(template)));
}

export function addTemplateCommands(program: Command): void {
  const making = (name: string): Command =>
    addMachineFlags(program.command(name))
      .option("--name <name>", "a name to find the template by")
      .option("--allow-http", "accept a registry without TLS");

  making("pull")
    .description("make a template from an OCI image, as its tag now stands")
    .argument("<image>", "such as ubuntu:24.04, oci:DIR:TAG or docker-archive:FILE")
    .action((image: string, flags: PullFlags, command: Command) =>
      inSession(command, (session) => pull(session, image, flags)),
    );

  addNetworkFlags(making("build"))
    .description("make a template from a Dockerfile")
    .argument("[context]", "the folder that COPY reads from", ".")
    .option("-f, --file <path>", "the Dockerfile (default: the one in the context)")
    .option("--build-arg <name[=value]>", "set an ARG", variable)
    .option("--target <stage>", "the stage to build (default: the last)")
    .option("--pull", "ask the registry again what each tag stands for")
    .action((context: string, flags: BuildFlags, command: Command) =>
      inSession(command, (session) => build(session, context, flags)),
    );
}
