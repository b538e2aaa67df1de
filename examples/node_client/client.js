// Calls a served step over gRPC, and prints its outputs as JSON. With `dagserve serve model.onnx --grpc-port 8001`:
//
//     npm install
//     node client.js 127.0.0.1:8001 model '{"x": [[1, 2, 3]]}'
//
// If the server wants a token, put it in DAGSERVE_TOKEN.

import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const ARRAYS = {
  BOOL: Uint8Array,
  INT8: Int8Array,
  INT16: Int16Array,
  INT32: Int32Array,
  INT64: BigInt64Array,
  UINT8: Uint8Array,
  UINT16: Uint16Array,
  UINT32: Uint32Array,
  UINT64: BigUint64Array,
  FP32: Float32Array,
  FP64: Float64Array,
};

function arrayType(datatype) {
  if (!ARRAYS[datatype]) throw new Error(`this client does not handle ${datatype}`);
  return ARRAYS[datatype];
}

/** Numbers go as their little-endian bytes, and each string after its length in four bytes. */
function toBytes(datatype, values) {
  if (datatype !== "BYTES") {
    const array = arrayType(datatype).from(values, datatype.endsWith("INT64") ? BigInt : Number);
    if (!datatype.startsWith("FP") && values.some((value, at) => value != array[at])) {
      throw new Error(`a value does not fit ${datatype}`);
    }
    return Buffer.from(array.buffer);
  }
  const strings = values.map((value) => Buffer.from(value));
  return Buffer.concat(strings.flatMap((each) => [Buffer.from(Uint32Array.of(each.length).buffer), each]));
}

function fromBytes(datatype, bytes) {
  if (datatype !== "BYTES") {
    const values = new (arrayType(datatype))(new Uint8Array(bytes).buffer); // The copy is aligned.
    return Array.from(values, datatype === "BOOL" ? Boolean : (value) => value);
  }
  const strings = [];
  for (let at = 0; at < bytes.length; at += 4 + bytes.readUInt32LE(at)) {
    strings.push(bytes.toString("utf8", at + 4, at + 4 + bytes.readUInt32LE(at)));
  }
  return strings;
}

function shapeOf(nested) {
  if (!Array.isArray(nested)) return [];
  const [first = [], ...others] = nested.map(shapeOf);
  if (others.some((shape) => `${shape}` !== `${first}`)) throw new Error("the rows of an input differ in length");
  return [nested.length, ...first];
}

function nest(values, [length, ...rest]) {
  if (length === undefined) return values[0];
  const size = values.length / length;
  return Array.from({ length }, (_, row) => nest(values.slice(row * size, (row + 1) * size), rest));
}

function connect(address) {
  const file = fileURLToPath(new URL("inference.proto", import.meta.url));
  const { inference } = grpc.loadPackageDefinition(loadSync(file, { longs: Number, defaults: true }));
  return new inference.GRPCInferenceService(address, grpc.credentials.createInsecure(), {
    "grpc.max_receive_message_length": -1,
  });
}

async function infer(client, model, inputs) {
  const headers = new grpc.Metadata();
  if (process.env.DAGSERVE_TOKEN) headers.set("authorization", `Bearer ${process.env.DAGSERVE_TOKEN}`);
  const call = (method, request) =>
    promisify(client[method]).call(client, request, headers, { deadline: Date.now() + 30_000 });

  const declared = (await call("ModelMetadata", { name: model })).inputs;
  const question = { modelName: model, inputs: [], rawInputContents: [] };
  for (const [name, nested] of Object.entries(inputs)) {
    const values = [nested].flat(Infinity);
    const guess = { string: "BYTES", boolean: "BOOL" }[typeof values[0]] ?? "FP64";
    const datatype = declared.find((each) => each.name === name)?.datatype || guess;
    question.inputs.push({ name, datatype, shape: shapeOf(nested) });
    question.rawInputContents.push(toBytes(datatype, values));
  }

  const { outputs, rawOutputContents } = await call("ModelInfer", question);
  return Object.fromEntries(
    outputs.map(({ name, datatype, shape }, at) => [name, nest(fromBytes(datatype, rawOutputContents[at]), shape)]),
  );
}

/** JSON has no big integers, so one that a number cannot hold is printed as a string. */
function printable(key, value) {
  if (typeof value !== "bigint") return value;
  return Number.isSafeInteger(Number(value)) ? Number(value) : `${value}`;
}

const [address, model, inputs] = process.argv.slice(2);
if (!inputs) {
  console.error("usage: node client.js HOST:PORT MODEL '{\"name\": values}'");
  process.exit(2);
}
const client = connect(address);
try {
  console.log(JSON.stringify(await infer(client, model, JSON.parse(inputs)), printable));
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
