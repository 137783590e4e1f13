"""Drives E2B's Python SDK against the server that the environment names, and prints what it saw."""

import asyncio
import json

from e2b import AsyncSandbox, CommandExitException, PtySize, Sandbox, SandboxQuery

seen = {}
labels = {"a b": "c&d"}
box = Sandbox.create(envs={"N": "1"}, metadata=labels)

seen["run"] = box.commands.run("echo $(id -un) $N").stdout
try:
    box.commands.run("echo no >&2; exit 3")
except CommandExitException as error:
    seen["failure"] = [error.exit_code, error.stderr]

cat = box.commands.run("cat", background=True, stdin=True)
box.commands.send_stdin(cat.pid, "typed")
box.commands.close_stdin(cat.pid)
seen["stdin"] = cat.wait().stdout

screen = []
terminal = box.pty.create(PtySize(rows=31, cols=91))
box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
terminal.wait(on_pty=screen.append)
seen["terminal"] = b"31 91" in b"".join(screen)

files = [{"path": "dir/a", "data": "one"}, {"path": "dir/b ü", "data": b"two"}]
box.files.write_files(files, metadata={"k": "v"})
box.files.write("zip", "zipped", gzip=True)
seen["read"] = [box.files.read(path) for path in ("dir/a", "dir/b ü", "zip")]
seen["listing"] = [[each.name, each.type.value, each.metadata] for each in box.files.list("dir")]
try:
    box.files.read("absent")
except Exception as error:
    seen["missing"] = type(error).__name__

watch = box.files.watch_dir("dir")
box.files.make_dir("dir/c")
while not (events := watch.get_new_events()):
    pass
seen["watched"] = [events[0].type.value, events[0].name]
watch.stop()

box.set_timeout(600)
info = box.get_info()
seen["info"] = [info.state.value, info.metadata]
seen["metrics"] = box.get_metrics()[0].mem_used > 0

snapshot = box.create_snapshot()
box.pause()
found = Sandbox.list(query=SandboxQuery(metadata=labels)).next_items()
seen["paused"] = [box.is_running(), [each.state.value for each in found]]


async def carry_on():
    again = await AsyncSandbox.connect(box.sandbox_id)
    copies = [*await again.fork(), await AsyncSandbox.create(snapshot.snapshot_id)]
    seen["copies"] = [await each.files.read("dir/a") for each in copies]

    events = asyncio.Queue()
    watch = await again.files.watch_dir("dir", on_event=events.put_nowait)
    await again.commands.run("mkdir dir/d")
    event = await events.get()
    seen["streamed"] = [event.type.value, event.name]
    await watch.stop()


asyncio.run(carry_on())
seen["gone"] = [box.kill(), box.is_running(), Sandbox.delete_snapshot(snapshot.snapshot_id)]
print(json.dumps(seen))
