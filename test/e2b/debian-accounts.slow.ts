/** A client's template, on images whose `sudo` and `su` ask PAM whether an account is valid. */
import { Sandbox, Template } from "e2b";
import { expect, onTestFinished, test } from "vitest";
import { debianImage } from "../support/debian-image.js";
import { useServer } from "./server.js";

const server = useServer();

test.each([
  ["has", "sudo-useradd", ["sudo", "passwd"]],
  ["lacks", "sudo", ["sudo"]],
])("a build's accounts are valid in an image that %s useradd", async (_, name, packages) => {
  await server.restart({ offline: true, images: { debian: await debianImage(name, packages) } });
  const steps = Template()
    .fromImage("debian")
    .runCmd("sudo touch /by-sudo")
    .setUser("builder")
    .setUser("user")
    .setEnvs({ PATH: "/opt/bin:/usr/bin" });
  await Template.build(steps, name, { cpuCount: 1, memoryMB: 512 });
  const sandbox = await Sandbox.create(name);
  onTestFinished(() => sandbox.kill().then(() => undefined));
  const { stdout } = await sandbox.commands.run("stat -c %U /by-sudo; sudo su builder -c whoami");
  expect(stdout).toBe("root\nbuilder\n");
  const login = await sandbox.commands.run("printenv PATH SHELL; ls ~/.profile");
  expect(login.stdout).toBe("/opt/bin:/usr/bin\n/bin/bash\n/home/user/.profile\n");
});
