/** The wire form of the service through which the SDKs list, change and watch files. */
import * as p from "../rpc/describe.js";

const { message, optional } = p;
const empty = message({});

export const FileType = {
  FILE_TYPE_UNSPECIFIED: 0,
  FILE_TYPE_FILE: 1,
  FILE_TYPE_DIRECTORY: 2,
  FILE_TYPE_SYMLINK: 3,
};

export const EventType = {
  EVENT_TYPE_UNSPECIFIED: 0,
  EVENT_TYPE_CREATE: 1,
  EVENT_TYPE_WRITE: 2,
  EVENT_TYPE_REMOVE: 3,
  EVENT_TYPE_RENAME: 4,
  EVENT_TYPE_CHMOD: 5,
};

const entry = message({
  name: [1, p.string],
  type: [2, p.enumeration(FileType)],
  path: [3, p.string],
  size: [4, p.int64],
  mode: [5, p.uint32],
  permissions: [6, p.string],
  owner: [7, p.string],
  group: [8, p.string],
  modifiedTime: [9, optional(p.timestamp)],
  symlinkTarget: [10, optional(p.string)],
  metadata: [11, p.stringMap],
});
const change = message({
  name: [1, p.string],
  type: [2, p.enumeration(EventType)],
  entry: [3, optional(entry)],
});

const path = message({ path: [1, p.string] });
const described = message({ entry: [1, optional(entry)] });
const watch = message({ path: [1, p.string], recursive: [2, p.bool], includeEntry: [3, p.bool] });
const watcher = message({ watcherId: [1, p.string] });

export type Entry = p.Init<p.Decoded<typeof entry>>;
export type Change = p.Init<p.Decoded<typeof change>>;
export type WatchRequest = p.Decoded<typeof watch>;

export const filesystemService = {
  packageName: "filesystem",
  name: "Filesystem",
  methods: {
    Stat: { input: path, output: described },
    MakeDir: { input: path, output: described },
    Remove: { input: path, output: empty },
    Move: {
      input: message({ source: [1, p.string], destination: [2, p.string] }),
      output: described,
    },
    ListDir: {
      input: message({ path: [1, p.string], depth: [2, p.uint32] }),
      output: message({ entries: [1, p.repeated(entry)] }),
    },
    WatchDir: {
      input: watch,
      output: message({
        start: [1, optional(empty)],
        filesystem: [2, optional(change)],
        keepalive: [3, optional(empty)],
      }),
      streams: "output",
    },
    CreateWatcher: { input: watch, output: watcher },
    GetWatcherEvents: { input: watcher, output: message({ events: [1, p.repeated(change)] }) },
    RemoveWatcher: { input: watcher, output: empty },
  },
} as const;
