import { chmodSync, linkSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { Sandbox, Template, waitForPort, type TemplateClass } from "e2b";
import { afterAll, expect, onTestFinished, test, vi } from "vitest";
import { busyboxLayer } from "../image/support/images.js";
import { Layout } from "../image/support/layout.js";
import { tar } from "../image/support/tar.js";
import { Scratch } from "../image/support/tools.js";
import { SMALL } from "../support/rig.js";
import { useServer } from "./server.js";

const scratch = new Scratch();
const image = new Layout(scratch.folder({})).image("one", [busyboxLayer()], {
  Env: ["PATH=/bin", "FROM_IMAGE=yes"],
  User: "app",
  WorkingDir: "/home/app",
});
const profiles = tar([
  { name: "etc/profile", data: "export PATH=/usr/local/bin:/bin\nexport PATH=$PATH:/added" },
  { name: "etc/skel/.profile", data: "FROM_SKELETON=yes" },
]);
const withProfile = new Layout(scratch.folder({})).image("one", [busyboxLayer(), profiles], {
  Env: ["PATH=/bin"],
});
const images = { busybox: image, "with-profile": withProfile };
const server = useServer({ images, buildDiskMiB: SMALL.diskMiB });
afterAll(scratch.remove);

async function build(template: TemplateClass, name: string, options: object = {}) {
  const log: string[] = [];
  const onBuildLogs = ({ message }: { message: string }) => log.push(message);
  const size = { cpuCount: 1, memoryMB: 512 };
  return { ...(await Template.build(template, name, { ...size, onBuildLogs, ...options })), log };
}

async function start(reference: string): Promise<Sandbox> {
  const sandbox = await Sandbox.create(reference);
  onTestFinished(() => sandbox.kill().then(() => undefined));
  return sandbox;
}

const run = async (sandbox: Sandbox, command: string) =>
  (await sandbox.commands.run(command)).stdout.trimEnd();
const onBase = () => Template().fromTemplate("base");
const RANDOM = "cat /proc/sys/kernel/random/uuid";

test("every kind of step means what it does on E2B", async () => {
  const context = scratch.folder({
    "site/index.html": "page",
    "site/deep/a b.txt": "deep",
    "one.conf": "1",
    "two.conf": "2",
    "run.sh": "echo ran",
  });
  symlinkSync("/etc/hostname", join(context, "site/link"));
  linkSync(join(context, "site/index.html"), join(context, "site/same.html"));
  chmodSync(join(context, "run.sh"), 0o600);
  const template = Template({ fileContextPath: context })
    .fromImage("busybox")
    .runCmd('echo "$(id -un) $PWD $FROM_IMAGE" | tee first')
    .copy("one.conf", "at-home/")
    .setEnvs({ PATH: "/opt/bin:$PATH", ODD: "$(reboot) `x` \\ '\"", CACHE: "$HOME/c" })
    .setUser("builder")
    .setWorkdir("/srv")
    .setWorkdir("app")
    .copy("site", "www")
    .copy("*.conf", "/etc/app/", { user: "root" })
    .copy("run.sh", "go", { mode: 0o755, gzip: false })
    .makeSymlink("go", "again")
    .runCmd("touch /by-root", { user: "root" })
    .setStartCmd(`${RANDOM} > www/id; exec httpd -f -p 8080 -h www`, waitForPort(8080));
  const { log, templateId } = await build(template, "Every-Step");
  expect(log).toEqual(expect.arrayContaining(["user /home/user yes", "[5/11] WORKDIR /srv"]));
  expect(log.join()).not.toContain("reboot");

  const [sandbox, sibling] = [await start("every-step"), await start(templateId)];
  expect(await run(sandbox, 'echo "$(id -un) $PWD $PATH $ODD $CACHE"')).toBe(
    "builder /srv/app /opt/bin:/bin $(reboot) `x` \\ '\" /root/c",
  );
  const paths = "/home/user/first /home/user/at-home/one.conf www/deep/* go /etc/app/* /by-root";
  expect(
    (
      await run(
        sandbox,
        `stat -c '%n %U' ${paths}; stat -c %a go; readlink www/link; cat www/same.html`,
      )
    ).split("\n"),
  ).toEqual([
    "/home/user/first user",
    "/home/user/at-home/one.conf user",
    "www/deep/a b.txt builder",
    "go builder",
    "/etc/app/one.conf root",
    "/etc/app/two.conf root",
    "/by-root root",
    "755",
    "/etc/hostname",
    "page",
  ]);
  const served = "wget -qO- 127.0.0.1:8080/id";
  expect(await run(sandbox, served)).toBe(await run(sibling, served));
  expect(await sandbox.getInfo()).toMatchObject({ templateId, cpuCount: 1, memoryMB: 512 });

  // The same port, so the base's start command must have been dropped.
  const derived = Template()
    .fromTemplate("every-step")
    .setStartCmd("exec httpd -f -p 8080 -h /etc/app", waitForPort(8080));
  await build(derived, "derived");
  expect(await run(await start("derived"), "id -un; wget -qO- 127.0.0.1:8080/two.conf")).toBe(
    "builder\n2",
  );
});

test("a copy expands variables, and leaves the folders that exist as they are", async () => {
  const context = scratch.folder({ "root/tmp/new/t": "", "root/etc/c": "", tool: "" });
  const template = Template({ fileContextPath: context })
    .fromImage("busybox")
    .runCmd("mkdir -p /tmp; chmod 1777 /tmp", { user: "root" })
    .copy("root", "/", { mode: 0o700 })
    .setEnvs({ APP: "/srv/app", SUB: "sub", OWNER: "root" })
    .copy("tool", "$APP/", { user: "$OWNER" })
    .copy("tool", "${SUB}/")
    .setWorkdir("$APP")
    .runCmd("echo $E2B_SANDBOX > /tmp/seen");
  await build(template, "copies");
  const listing = "stat -c '%n %U %a' /tmp /etc /tmp/new; stat -c '%n %U' $PWD/* ~/sub/*";
  expect((await run(await start("copies"), `${listing}; cat /tmp/seen`)).split("\n")).toEqual([
    "/tmp root 1777",
    "/etc root 755",
    "/tmp/new user 700",
    "/srv/app/tool root",
    "/home/user/sub/tool user",
    "true",
  ]);
});

test("a template's PATH holds in a login shell whose profile sets another", async () => {
  const template = Template()
    .fromImage("with-profile")
    .setEnvs({ PATH: "/opt/bin:$PATH" })
    .runCmd("echo $PATH > in-step");
  await build(template, "paths");
  expect(await run(await start("paths"), "cat in-step; echo $PATH $FROM_SKELETON")).toBe(
    "/opt/bin:/bin:/added\n/opt/bin:/bin:/added yes",
  );
});

test("a Dockerfile's root user and folder hold, also in a snapshot and after a restart", async () => {
  await build(Template().fromDockerfile("FROM busybox\nUSER root\nWORKDIR /"), "as-root");
  await server.restart();
  const { snapshotId } = await (await start("as-root")).createSnapshot();
  expect(await run(await start(snapshotId), 'echo "$(id -un) $PWD"')).toBe("root /");
});

test("steps are cached, and what skipCache made is what later builds get", async () => {
  const steps = (skip: boolean) => {
    const first = onBase().runCmd(`${RANDOM} > a`);
    return (skip ? first.skipCache() : first).runCmd(`${RANDOM} > b`);
  };
  const draw = async (template: TemplateClass, options?: object) => {
    const { buildId, log } = await build(template, "drawn", options);
    const [a, b] = (await run(await start(`drawn:${buildId}`), "cat a b")).split("\n");
    return { a, b, cached: log.filter((line) => /^CACHED \[\d/.test(line)).length };
  };
  const first = await draw(steps(false));
  expect(await draw(steps(false))).toEqual({ ...first, cached: 2 });
  const skipped = await draw(steps(true));
  expect([skipped.a === first.a, skipped.b === first.b, skipped.cached]).toEqual([true, false, 1]);
  expect(await draw(steps(false))).toEqual({ ...skipped, cached: 2 });
  expect((await draw(steps(false), { skipCache: true })).a).not.toBe(first.a);
});

test("clients that build one template at once cause one build", async () => {
  const template = () => onBase().runCmd(`${RANDOM}; echo once`);
  const builds = await Promise.all([1, 2, 3].map(() => build(template(), "popular")));
  expect(builds.flatMap(({ log }) => log).filter((line) => line === "once")).toHaveLength(1);
});

test("tags name builds, and templates are listed and deleted", async () => {
  expect(await Template.exists("tagged")).toBe(false);
  await expect(Template.getTags("tagged")).rejects.toThrow(/404/);
  const one = await build(onBase().runCmd("echo 1 > v"), "tagged:v1", { tags: ["stable"] });
  const two = await build(onBase().runCmd("echo 2 > v"), "tagged:v2");
  expect([one.tags, two.templateId]).toEqual([["v1", "stable"], one.templateId]);
  expect([await Template.exists("tagged"), await Template.exists("tagged:default")]).toEqual([
    true,
    false,
  ]);
  expect(await Template.assignTags("tagged:v2", ["stable", "default"])).toMatchObject({
    buildId: two.buildId,
  });
  await Template.removeTags("tagged", "v2");
  const tags = await Template.getTags(one.templateId);
  expect(Object.fromEntries(tags.map(({ tag, buildId }) => [tag, buildId]))).toEqual({
    v1: one.buildId,
    stable: two.buildId,
    default: two.buildId,
  });
  expect(await run(await start("tagged:v1"), "cat v")).toBe("1");
  expect(await run(await start("tagged"), "cat v")).toBe("2");

  await server.restart();
  expect((await Template.getBuildStatus(one)).status).toBe("ready");
  const listed = (await server.rest("GET", "/v2/templates")).json();
  expect(listed).toContainEqual(expect.objectContaining({ names: ["tagged"], buildCount: 2 }));
  expect((await server.rest("GET", `/templates/${one.templateId}`)).json().builds).toHaveLength(2);
  expect((await server.rest("DELETE", "/templates/tagged")).status).toBe(204);
  await expect(Sandbox.create("tagged:v1")).rejects.toThrow(/no template/);
  expect((await server.rest("DELETE", "/templates/tagged")).status).toBe(404);
});

test("deleting a template does not wait for other builds, or for its base", async () => {
  let started = 0;
  await server.restart({
    templates: (name) => (name === "stalled" ? new Promise(() => void started++) : undefined),
  });
  onTestFinished(() => server.restart());
  const begin = (name: string) =>
    Template.buildInBackground(Template().fromTemplate("stalled"), name);
  const remove = async (name: string) => (await server.rest("DELETE", `/templates/${name}`)).status;
  const slots = Math.max(availableParallelism(), 2);
  for (let n = 0; n < slots; n++) await begin(`running-${n}`);
  for (const name of ["deleted", "next"]) await begin(name);

  expect(await remove("deleted")).toBe(204);
  expect(started).toBe(slots);
  expect(await remove("running-0")).toBe(204);
  await expect.poll(() => started, { timeout: 60_000 }).toBe(slots + 1);
});

test("a failed build says which step failed, and leaves the last good one in place", async () => {
  await build(onBase().runCmd("echo 1 > v"), "fragile");
  const failing = onBase().runCmd("echo 1 > v").runCmd("echo why; exit 3");
  const info = await Template.buildInBackground(failing, "fragile", { cpuCount: 1, memoryMB: 512 });
  const { reason } = await vi.waitFor(async () => {
    const status = await Template.getBuildStatus(info);
    expect(status.status).toBe("error");
    return status;
  }, 120_000);
  expect(reason).toMatchObject({
    step: "2",
    message: expect.stringMatching(/^\[2\/2\] RUN .* 3:\nwhy/),
  });
  const found = await server.rest(
    "GET",
    `/templates/${info.templateId}/builds/${info.buildId}/logs?level=error`,
  );
  expect(found.json().logs).toMatchObject([{ step: "2" }]);
  expect(await run(await start("fragile"), "cat v")).toBe("1");
  await expect(build(onBase().setStartCmd("exit 4", "false"), "fragile")).rejects.toThrow(
    /^\[finalize\]/,
  );
  await expect(build(onBase().runCmd("id", { user: "absent" }), "fragile")).rejects.toThrow(
    /^\[1\/1\] RUN .*invalid username: 'absent'$/,
  );
});

test("a build reads nothing of the host's, and obeys offline", async () => {
  await expect(build(Template().fromImage(image), "local")).rejects.toThrow(/not in a registry/);
  await expect(build(Template().fromImage("127.0.0.1:1/a"), "pulled")).rejects.toThrow(
    /no replacement/,
  );
  const { log } = await build(
    onBase().runCmd("echo routes $(grep -c ^eth /proc/net/route)"),
    "offline",
  );
  expect(log).toContain("routes 0");
  await expect(build(onBase(), "other")).rejects.toThrow(/host's templates/);
  await expect(build(onBase(), "../up")).rejects.toThrow(/letters, digits/);
});

/** Builds `COPY . /to` from an archive that no SDK would make. */
async function copyOut(hash: string, archive: Buffer | null) {
  const asked = { name: "raw", cpuCount: 1, memoryMB: 512 };
  const { templateID, buildID } = (await server.rest("POST", "/v3/templates", asked)).json();
  const { url } = (await server.rest("GET", `/templates/${templateID}/files/${hash}`)).json();
  if (archive) expect((await fetch(url, { method: "PUT", body: archive })).status).toBe(200);
  const steps = [{ type: "COPY", args: [".", "/to"], filesHash: hash }];
  const path = `/templates/${templateID}/builds/${buildID}`;
  await server.rest("POST", `/v2${path}`, { fromTemplate: "base", steps });
  return vi.waitFor(async () => {
    const { status, reason } = (await server.rest("GET", `${path}/status`)).json();
    expect(status).not.toBe("building");
    return { url, status, message: reason?.message };
  }, 120_000);
}

test("an uploaded archive is never trusted", async () => {
  const outside = scratch.folder({});
  writeFileSync(join(outside, "kept"), "host");
  const throughLink = tar([
    { name: "out", type: "2", link: outside },
    { name: "out/kept", data: "client" },
  ]);
  const { url } = await copyOut("a".repeat(64), throughLink);
  expect(readFileSync(join(outside, "kept"), "utf8")).toBe("host");

  const failures = {
    "leads outside the root": tar([{ name: "../up", data: "x" }]),
    "have not been uploaded": null,
    archive: Buffer.from("no archive ".repeat(100)),
  };
  for (const [index, [words, archive]] of Object.entries(failures).entries()) {
    expect(await copyOut(`${index}`.repeat(64), archive)).toMatchObject({
      status: "error",
      message: expect.stringContaining(words),
    });
  }
  for (const forged of [url.replace("/aaaa", "/bbbb"), url.replace("expires=", "expires=1")]) {
    expect((await fetch(forged, { method: "PUT", body: "x" })).status).toBe(401);
  }
});
