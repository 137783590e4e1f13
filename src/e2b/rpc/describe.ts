/**
 * Protobuf services as typed literals, from which the protobuf library's descriptors are made at
 * run time, so that there is no generated code. Only what shows on the wire is stated: messages
 * have no names, and the members of a `oneof` are plain optional fields.
 */
import { create, createFileRegistry, type DescService } from "@bufbuild/protobuf";
import {
  DescriptorProtoSchema,
  EnumDescriptorProtoSchema,
  FieldDescriptorProto_Label as Label,
  FieldDescriptorProto_Type as Wire,
  file_google_protobuf_timestamp as timestampFile,
  FileDescriptorProtoSchema,
  ServiceDescriptorProtoSchema,
  type Timestamp,
} from "@bufbuild/protobuf/wkt";

export interface Type<T = unknown> {
  wire: Wire;
  form?: "optional" | "repeated" | "map";
  typeName?: string;
  fields?: Fields;
  values?: Record<string, number>;
  /** Never set: it carries the type of the decoded value. */
  decoded?: [T];
}

type Fields = Record<string, readonly [number: number, type: Type]>;

export type Decoded<T> = T extends Type<infer V> ? V : never;

/** What may be sent as a `T`: any field can be left out. */
export type Init<T> = T extends Uint8Array | string | number | bigint | boolean | undefined
  ? T
  : T extends (infer Item)[]
    ? Init<Item>[]
    : { [K in keyof T]?: Init<T[K]> };

export const bool: Type<boolean> = { wire: Wire.BOOL };
export const bytes: Type<Uint8Array> = { wire: Wire.BYTES };
export const int64: Type<bigint> = { wire: Wire.INT64 };
export const sint32: Type<number> = { wire: Wire.SINT32 };
export const uint32: Type<number> = { wire: Wire.UINT32 };
export const string: Type<string> = { wire: Wire.STRING };
export const timestamp: Type<Timestamp> = {
  wire: Wire.MESSAGE,
  typeName: ".google.protobuf.Timestamp",
};
export const stringMap: Type<Record<string, string>> = {
  wire: Wire.MESSAGE,
  form: "map",
  fields: { key: [1, string], value: [2, string] },
};

export function optional<T>(type: Type<T>): Type<T | undefined> {
  return { ...type, form: "optional" };
}

export function repeated<T>({ decoded, ...type }: Type<T>): Type<T[]> {
  return { ...type, form: "repeated" };
}

export function enumeration(values: Record<string, number>): Type<number> {
  return { wire: Wire.ENUM, values };
}

/** As a field it must be `optional` or `repeated`, since a message has no zero value. */
export function message<const F extends Fields>(
  fields: F,
): Type<{ -readonly [K in keyof F]: Decoded<F[K][1]> }> {
  return { wire: Wire.MESSAGE, fields };
}

export interface Method {
  input: Type;
  output: Type;
  streams?: "input" | "output";
}

export interface Service<M extends Record<string, Method> = Record<string, Method>> {
  packageName: string;
  name: string;
  methods: M;
}

export function describe({ packageName, name, methods }: Service): DescService {
  const file = create(FileDescriptorProtoSchema, {
    name: `${packageName}.proto`,
    package: packageName,
    syntax: "proto3",
    dependency: [timestampFile.proto.name],
  });
  let count = 0;

  function declare({ fields, values, form, typeName }: Type): string | undefined {
    if (!fields && !values) return typeName;
    const own = `Type${++count}`;
    if (values) {
      const value = Object.entries(values).map(([name, number]) => ({ name, number }));
      file.enumType.push(create(EnumDescriptorProtoSchema, { name: own, value }));
    } else {
      const field = Object.entries(fields ?? {}).map(([jsonName, [number, type]]) => ({
        name: jsonName.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`),
        jsonName,
        number,
        type: type.wire,
        typeName: declare(type),
        label: type.form === "repeated" || type.form === "map" ? Label.REPEATED : Label.OPTIONAL,
        proto3Optional: type.form === "optional",
      }));
      const options = { mapEntry: form === "map" };
      file.messageType.push(create(DescriptorProtoSchema, { name: own, field, options }));
    }
    return `.${packageName}.${own}`;
  }

  const method = Object.entries(methods).map(([name, { input, output, streams }]) => ({
    name,
    inputType: declare(input),
    outputType: declare(output),
    clientStreaming: streams === "input",
    serverStreaming: streams === "output",
  }));
  file.service.push(create(ServiceDescriptorProtoSchema, { name, method }));
  return createFileRegistry(file, () => timestampFile).getService(`${packageName}.${name}`)!;
}
