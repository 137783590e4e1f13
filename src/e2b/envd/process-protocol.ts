/** The wire form of the service through which the SDKs run commands and terminals. */
import * as p from "../rpc/describe.js";

const { message, optional } = p;
const empty = message({});

const selector = optional(message({ pid: [1, optional(p.uint32)], tag: [2, optional(p.string)] }));
const config = message({
  cmd: [1, p.string],
  args: [2, p.repeated(p.string)],
  envs: [3, p.stringMap],
  cwd: [4, optional(p.string)],
});
const size = message({ cols: [1, p.uint32], rows: [2, p.uint32] });
const pty = optional(message({ size: [1, optional(size)] }));
const input = optional(message({ stdin: [1, optional(p.bytes)], pty: [2, optional(p.bytes)] }));
const signal = p.enumeration({ SIGNAL_UNSPECIFIED: 0, SIGNAL_SIGKILL: 9, SIGNAL_SIGTERM: 15 });
const selection = message({ process: [1, selector] });
const listed = message({
  config: [1, optional(config)],
  pid: [2, p.uint32],
  tag: [3, optional(p.string)],
});

const output = message({
  stdout: [1, optional(p.bytes)],
  stderr: [2, optional(p.bytes)],
  pty: [3, optional(p.bytes)],
});
const end = message({
  exitCode: [1, p.sint32],
  exited: [2, p.bool],
  status: [3, p.string],
  error: [4, optional(p.string)],
});
const event = message({
  start: [1, optional(message({ pid: [1, p.uint32] }))],
  data: [2, optional(output)],
  end: [3, optional(end)],
  keepalive: [4, optional(empty)],
});
const events = { output: message({ event: [1, optional(event)] }), streams: "output" } as const;

const start = message({
  process: [1, optional(config)],
  pty: [2, pty],
  tag: [3, optional(p.string)],
  stdin: [4, optional(p.bool)],
});

export type Selector = p.Decoded<typeof selector>;
export type Input = p.Decoded<typeof input>;
export type StartRequest = p.Decoded<typeof start>;
export type ListedProcess = p.Init<p.Decoded<typeof listed>>;
export type ProcessEvent = p.Init<p.Decoded<typeof event>>;

export const processService = {
  packageName: "process",
  name: "Process",
  methods: {
    List: { input: empty, output: message({ processes: [1, p.repeated(listed)] }) },
    Start: { input: start, ...events },
    Connect: { input: selection, ...events },
    Update: { input: message({ process: [1, selector], pty: [2, pty] }), output: empty },
    SendInput: { input: message({ process: [1, selector], input: [2, input] }), output: empty },
    StreamInput: {
      input: message({
        start: [1, optional(selection)],
        data: [2, optional(message({ input: [2, input] }))],
      }),
      output: empty,
      streams: "input",
    },
    SendSignal: { input: message({ process: [1, selector], signal: [2, signal] }), output: empty },
    CloseStdin: { input: selection, output: empty },
  },
} as const;
