import { describe, expect, test } from "vitest";
import { unwrap } from "../../src/index.js";
import { Task } from "../../src/tasks/index.js";
import { busyboxLayer, output } from "../image/support/images.js";
import { Layout } from "../image/support/layout.js";
import { SMALL } from "../support/rig.js";
import { useRig } from "../support/use-rig.js";
import { noWorld, PUBLIC, useWorld } from "../support/world.js";
import { useTaskFolders } from "./support.js";

describe.skipIf(noWorld)(`a task's network ${noWorld}`, () => {
  const world = useWorld();
  const rig = useRig();
  const { scratch, harbor } = useTaskFolders();
  const busybox = new Layout(scratch.folder()).image("a", [busyboxLayer()], { Env: ["PATH=/bin"] });
  const images = { busybox };

  test("the set-up, the agent and the tests each have their own policy", async () => {
    for (const [index, name] of ["agent", "tests"].entries()) {
      await world().http(`${name}.test`, [PUBLIC[index]!], (_, response) => response.end(name));
    }
    const reach = "echo $(wget -qO- http://agent.test/) $(wget -qO- http://tests.test/)";
    const folder = harbor({
      "task.toml": `environment.docker_image = "busybox"
agent = { network_mode = "allowlist", allowed_hosts = ["Agent.test."] }
verifier = { network_mode = "allowlist", allowed_hosts = ["tests.test"] }
steps = [{ name = "a" }, { name = "b", agent.network_mode = "no-network" }]`,
      "steps/a/instruction.md": "",
      "steps/a/workdir/setup.sh": `${reach} > /at-setup`,
      "steps/b/instruction.md": "",
      "tests/test.sh": `exec 2>/dev/null; ${reach}; echo 1 > /logs/verifier/reward.txt`,
    });
    const o = { ...SMALL, runtime: rig.runtime, images };
    const task = await unwrap(Task.load(folder, o));
    await using sandbox = await unwrap(task.start());
    expect((await unwrap(task.grade(sandbox))).output).toBe("tests\n");
    expect(await output(sandbox, `cat /at-setup; ${reach}`)).toBe("agent tests\nagent");
    await unwrap(task.beginStep(sandbox, "b"));
    expect(await output(sandbox, reach)).toBe("");

    const offline = await unwrap(Task.load(folder, { ...o, network: "off" }));
    expect((await unwrap(offline.grade(sandbox, { step: "b" }))).output).toBe("\n");
  });

  test("in a clean grade, a process that the agent left never gets the tests' network", async () => {
    let requests = 0;
    await world().http("answers.test", [PUBLIC[2]!], (_, response) =>
      response.end(`${++requests}`),
    );
    const folder = harbor({
      "task.toml": `agent.network_mode = "no-network"`,
      "environment/Dockerfile": "FROM busybox",
      "environment/docker-compose.yaml":
        "services: { db: { image: busybox, command: sleep 9999 } }",
      "tests/test.sh": "wget -qO- http://answers.test/; echo 1 > /logs/verifier/reward.txt",
    });
    const task = await unwrap(Task.load(folder, { ...SMALL, runtime: rig.runtime, images }));
    await using sandbox = await unwrap(task.start());
    const loop = `while :; do wget -qO- http://${PUBLIC[2]}/; usleep 20000; done`;
    await output(sandbox, `setsid sh -c '${loop}' </dev/null >/dev/null 2>&1 &`);
    expect((await unwrap(task.grade(sandbox, { clean: ["/tmp"] }))).output).toBe("1");
  });
});
