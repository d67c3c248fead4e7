// Sends a tool call, in a way that turns its failure into an error unless the code checks it.
import { beforeWrite, watchResult } from "./failures.js";
import { ask } from "./requests.js";

/** `call` comes from `watch`. `method` is the host's `call_tool` or `call_function`. */
export async function sendCall(call, method, server, tool, args) {
  const held = beforeWrite(call, () => mayWrite(server, tool), args);
  if (held) await held;
  return watchResult(call, await ask({ method, server, tool, arguments: withBase64(args) }));
}

// Writes bytes as `{ base64 }`, as deep as the content of a file in a list. JSON has no bytes.
function withBase64(value, depth = 4) {
  if (value instanceof ArrayBuffer || value instanceof Uint8Array) {
    return { base64: Buffer.from(value).toString("base64") };
  }
  if (depth === 0) return value;
  if (Array.isArray(value)) return value.map((item) => withBase64(item, depth - 1));
  if (value?.constructor !== Object || value.toJSON) return value;
  const fields = Object.entries(value).map(([key, item]) => [key, withBase64(item, depth - 1)]);
  return Object.fromEntries(fields);
}

// The host refuses the question for a tool that is not offered.
async function mayWrite(server, tool) {
  return !(await ask({ method: "only_reads", server, tool }).catch(() => false));
}
