// Sends a tool call, in a way that turns its failure into an error unless the code checks it.
import { beforeWrite, watchResult } from "./failures.js";
import { ask } from "./requests.js";

const MOST_DEPTH = 500;

/** `call` comes from `watch`. `method` is the host's `call_tool` or `call_function`. */
export async function sendCall(call, method, server, tool, args) {
  const held = beforeWrite(call, () => mayWrite(server, tool), args);
  if (held) await held;
  return watchResult(call, await ask({ method, server, tool, arguments: forJson(args) }));
}

// Converts what `JSON.stringify` would empty or garble in silence. Bytes become `{ base64 }`.
function forJson(value, depth = 0) {
  if (typeof value !== "object" || value === null) return value;
  if (value instanceof ArrayBuffer || value instanceof Uint8Array) {
    return { base64: Buffer.from(value).toString("base64") };
  }
  if (value.toJSON) return value;
  if (depth > MOST_DEPTH) throw new TypeError("An argument contains itself, or is too deep.");
  if (value instanceof Promise) throw new TypeError("An argument is a promise. Await it first.");
  if (value[Symbol.toStringTag] === "Blob" || value[Symbol.toStringTag] === "File") {
    throw new TypeError("An argument is a Blob. Give its bytes, from `await blob.arrayBuffer()`.");
  }
  const convert = (item) => forJson(item, depth + 1);
  if (value[Symbol.iterator] && !(value instanceof Map)) return Array.from(value, convert);
  const fields = value instanceof Map ? [...value] : Object.entries(value);
  return Object.fromEntries(fields.map(([key, item]) => [key, convert(item)]));
}

// The host refuses the question for a tool that is not offered.
async function mayWrite(server, tool) {
  return !(await ask({ method: "only_reads", server, tool }).catch(() => false));
}
