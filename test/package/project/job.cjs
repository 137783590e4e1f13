/** The main job: prepare a sandbox, fork it, and read back what each child did. */
module.exports = async function job({ Sandbox, Template, unwrap }) {
  const template = await unwrap(Template.base({ memoryMiB: 256, diskMiB: 256 }));
  const sandbox = await unwrap(Sandbox.create(template));
  try {
    await unwrap(sandbox.files.write("/n", "20"));
    const fork = await unwrap(sandbox.fork({ count: 2 }));
    const sums = await fork.map((child, index) => child.exec(`echo $(($(cat /n) + ${index}))`));
    await unwrap(fork.kill());
    return (await Promise.all(sums.map(unwrap))).map(({ stdout }) => stdout.trim()).join(" ");
  } finally {
    await sandbox.kill();
  }
};
