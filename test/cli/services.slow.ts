/** The commands that reach beyond the home: images, the store, the host and the E2B server. */
import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Sandbox as E2bSandbox } from "e2b";
import { expect, onTestFinished, test, vi } from "vitest";
import { busyboxLayer } from "../image/support/images.js";
import { Layout } from "../image/support/layout.js";
import { launch, succeed } from "../support/built-package.js";
import { useCli } from "./use-cli.js";

const cli = useCli();
vi.setConfig({ testTimeout: 600_000 });
const SMALL = ["--memory", "256M", "--disk", "256"];

test("pull, build, and a step that fails", async () => {
  const layout = new Layout(join(cli.folder, "image"));
  const image = layout.image("v1", [busyboxLayer()]);
  const pulled = await cli.run("pull", image, "--name", "pulled", ...SMALL);
  expect(JSON.parse(pulled.stdout)).toMatchObject({
    kind: "template",
    name: "pulled",
    memoryMiB: 256,
  });
  expect(pulled.stderr).toMatch(/^convert [0-9a-f]{12}$/m);

  const context = join(cli.folder, "context");
  await mkdir(context);
  await writeFile(join(context, "note"), "copied\n");
  const steps = ["ARG WORD", "COPY note /", 'RUN echo "$WORD" | tee -a /note && test "$WORD"'];
  await writeFile(join(context, "Dockerfile"), [`FROM ${image}`, ...steps].join("\n"));
  const build = ["build", context, "--no-network", ...SMALL];
  const built = await cli.run(...build, "--build-arg", "WORD=built", "--name", "built");
  expect(built).toMatchObject({ code: 0, stderr: expect.stringMatching(/RUN echo.*\nbuilt\n/) });
  const mount = ["--mount", `${context}:/host`];
  expect(await cli.text("run", ...mount, "built", "cat", "/note", "/host/note")).toBe(
    "copied\nbuilt\ncopied\n",
  );

  const failed = await cli.run(...build, "--quiet");
  expect(failed).toMatchObject({
    code: 1,
    stdout: "",
    stderr: expect.stringMatching(/^agentenv: .*4/),
  });
});

test("compose makes a template of a project", async () => {
  const image = new Layout(join(cli.folder, "service")).image("v1", [busyboxLayer()]);
  const file = join(cli.folder, "compose.yaml");
  const service = { image: "box", network_mode: "none", command: "sleep 999", hostname: "${WORD}" };
  await writeFile(file, JSON.stringify({ services: { app: service } }));
  const flags = ["--image", `box=${image}`, "--variable", "WORD=given", "--no-network", ...SMALL];
  await cli.json("compose", file, "--name", "stack", ...flags);
  expect(await cli.text("run", "stack", "hostname")).toBe("given\n");
});

test("what is pushed runs on another home, and gc frees it once it is removed", async () => {
  const store = ["--store", join(cli.folder, "store")];
  const other = [...store, "--home", join(cli.folder, "other")];
  await mkdir(store[1]!);
  const id = await cli.create("--env", "WORD=pushed");
  const refused = await cli.run("push", id);
  expect(refused).toMatchObject({ code: 1, stderr: expect.stringContaining("store") });

  await cli.text("snapshot", id, "shared");
  expect(await cli.json(...store, "push", "shared")).toMatchObject({ name: "shared" });
  expect(await cli.json(...store, "pause", "--push", id)).toMatchObject({ id, state: "paused" });
  expect(await cli.text(...other, "run", "shared", "echo $WORD")).toBe("pushed\n");
  expect(await cli.text(...other, "exec", id, "echo $AGENTENV_SANDBOX_ID")).toBe(`${id}\n`);

  await cli.text(...other, "rm", id, "shared");
  expect(await cli.json(...other, "gc", "--remote", "--dry-run")).toMatchObject({
    dryRun: true,
    store: {},
  });
  expect(await cli.text(...other, "gc", "-o", "table")).toMatch(
    /^WHERE +LAYERS +FREED\nhome +\d+ /,
  );
});

test("doctor gives each check, and what would run", async () => {
  const report = await cli.text("doctor", "-o", "table");
  expect(report).toMatch(/^fuse +ok .*\n\nSandboxes run on \w+ \(\w+\)/ms);
  const broken = await cli.run("doctor", "--home", "/dev/null/home");
  expect([broken.code, JSON.parse(broken.stdout).ok]).toEqual([1, false]);
});

test("e2b serves the real SDK until it is stopped", async () => {
  const flags = ["--port", "0", "--offline", "--max-sandboxes", "1"];
  const server = cli.start("e2b", ...flags, "--template", `base=${cli.template}`);
  onTestFinished(() => void server.child.kill("SIGKILL"));
  const env = JSON.parse(await server.printed(/^}/m));
  const url = new URL(env.E2B_API_URL);
  expect([url.hostname, env.E2B_SANDBOX_URL]).toEqual(["127.0.0.1", url.origin]);
  for (const name of Object.keys(env)) vi.stubEnv(name, env[name]);
  const sandbox = await E2bSandbox.create();
  await sandbox.files.write("/tmp/a", "served");
  expect(await sandbox.files.read("/tmp/a")).toBe("served");
  await expect(E2bSandbox.create()).rejects.toThrow(/maxSandboxes is 1/);
  expect(env.E2B_VOLUME_API_URL).toBe(url.origin);

  const second = await cli.run("e2b", "--port", url.port);
  expect(second).toMatchObject({ code: 1, stderr: expect.stringContaining("it is in use") });
  server.child.kill("SIGINT");
  expect((await server.ended).code).toBe(0);
});

test("e2b serves TLS, and with --pause-on-exit a sandbox outlives the server", async () => {
  const [cert, key] = [join(cli.folder, "cert.pem"), join(cli.folder, "key.pem")];
  const subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.2";
  const request = `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes ${subject}`;
  await succeed("openssl", [...request.split(" "), "-keyout", key, "-out", cert]);
  expect((await cli.run("e2b", "--tls-cert", cert)).stderr).toContain("needs both");
  expect((await cli.run("e2b", "--pause-on-exit")).stderr).toContain("needs E2B_API_KEY");

  const E2B_API_KEY = `e2b_${"ab".repeat(20)}`;
  const flags = ["--host", "127.0.0.2", "--port", "0", "--tls-cert", cert, "--tls-key", key];
  async function withServer(script: string): Promise<string> {
    const args = [cli.bin, "e2b", ...flags, "--offline", "--pause-on-exit"];
    const server = launch(process.execPath, args, { env: { ...cli.env, E2B_API_KEY } });
    onTestFinished(() => void server.child.kill("SIGKILL"));
    const urls = JSON.parse(await server.printed(/^}/m));
    expect(urls.E2B_API_URL).toMatch(/^https:\/\/127\.0\.0\.2:/);
    const code = `import { Sandbox } from "e2b"; ${script}; process.exit()`;
    const printed = await succeed(process.execPath, ["--input-type=module", "-e", code], {
      env: { ...urls, E2B_API_KEY, NODE_EXTRA_CA_CERTS: cert },
      cwd: import.meta.dirname,
    });
    server.child.kill("SIGTERM");
    expect((await server.ended).code).toBe(0);
    return printed.trim();
  }
  const id = await withServer(`const box = await Sandbox.create("${cli.template}");
    await box.commands.run("sleep 9999", { background: true });
    console.log(box.sandboxId)`);
  const found = await withServer(`const { state } = await Sandbox.getInfo("${id}");
    const box = await Sandbox.connect("${id}");
    console.log(state, (await box.commands.list()).length);
    await box.kill()`);
  expect(found).toBe("running 1");
});
