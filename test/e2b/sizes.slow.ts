/** Sizes that clients ask for. Each new one boots a kernel. */
import { Sandbox, Template } from "e2b";
import { expect, test } from "vitest";
import { Snapshot, Template as NativeTemplate, unwrap } from "../../src/index.js";
import { useServer } from "./server.js";

const server = useServer();

const numberFrom = async (sandbox: Sandbox, command: string) =>
  Number((await sandbox.commands.run(command)).stdout);
const templateIds = async () =>
  (await unwrap(NativeTemplate.list({ runtime: server.rig.runtime }))).map(({ id }) => id);

test("minFreeDiskMb grows a template's disk, and keeps its files and its start command", async () => {
  const steps = Template()
    .fromTemplate("base")
    .runCmd("echo 7 > kept")
    .setStartCmd("exec sleep 9999", "true");
  await Template.build(steps, "roomy", { cpuCount: 1, memoryMB: 512, minFreeDiskMb: 1500 });
  const sandbox = await Sandbox.create("roomy");
  expect(await numberFrom(sandbox, "df -Pm / | awk 'NR == 2 { print $4 }'")).toBeGreaterThan(1500);
  expect(await numberFrom(sandbox, "cat kept")).toBe(7);
  expect(await numberFrom(sandbox, "ps | grep -c '[s]leep 9999'")).toBe(1);

  await server.rest("POST", "/v2/sandboxes", { templateID: "roomy", cpuCount: 2 });
  expect(await templateIds()).toHaveLength(3);
  await server.rest("DELETE", "/templates/roomy");
  expect(await templateIds()).toEqual([server.rig.template.id]);
});

test("cpuCount and memoryMB at create resize a snapshot, which keeps its files and variables", async () => {
  const source = await Sandbox.create({ envs: { N: "8" } });
  await source.files.write("kept", "7");
  const { snapshotId: templateID } = await source.createSnapshot();
  const size = { cpuCount: 2, memoryMB: 768 };
  const created = await server.rest("POST", "/v2/sandboxes", { templateID, ...size });
  const { sandboxID } = created.json();
  const sandbox = await Sandbox.connect(sandboxID);
  expect(await sandbox.getInfo()).toMatchObject(size);
  expect(await numberFrom(sandbox, "nproc")).toBe(2);
  const memoryKiB = await numberFrom(sandbox, "awk '/MemTotal/ { print $2 }' /proc/meminfo");
  expect(memoryKiB / 1024).toSatisfy((mib: number) => mib > 640 && mib <= 768);
  expect(await numberFrom(sandbox, "echo $(cat kept)$N")).toBe(78);

  const connect = (body: object) => server.rest("POST", `/v2/sandboxes/${sandboxID}/connect`, body);
  expect((await connect(size)).status).toBe(200);
  expect((await connect({ cpuCount: 4 })).status).toBe(501);

  const stored = await unwrap(Snapshot.list({ runtime: server.rig.runtime }));
  const operators = await unwrap(NativeTemplate.from(stored[0]!).build({ network: "off" }));
  await Sandbox.deleteSnapshot(templateID);
  expect(await templateIds()).toEqual([server.rig.template.id, operators.id]);
  expect(await numberFrom(sandbox, "cat kept")).toBe(7);
});

test("a resized template's start command has only the network that the request allows", async () => {
  const service = NativeTemplate.from(server.rig.template).start(
    "ip route > /routes; touch /dev/shm/ready; exec sleep 9999",
    { ready: "test -e /dev/shm/ready" },
  );
  const templates = { service: await unwrap(service.build({ network: "off" })) };
  await server.restart({ offline: false, templates });
  const routesAtStart = async (network: object) => {
    const body = { templateID: "service", cpuCount: 2, memoryMB: 768, ...network };
    const { sandboxID } = (await server.rest("POST", "/v2/sandboxes", body)).json();
    return (await Sandbox.connect(sandboxID)).files.read("/routes");
  };
  expect(await routesAtStart({})).toContain("default");
  expect(await routesAtStart({ allow_internet_access: false })).not.toContain("default");
});
