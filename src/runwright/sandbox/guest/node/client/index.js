// What a cell gets from `import { callTool, fetch, spawn, ToolError } from "runwright"`.
import { beforeWrite, watch, watchedFetch, watchResult } from "./failures.js";
import { fetch as fetchByHost } from "./fetch.js";
import { ask } from "./requests.js";

export { ToolError } from "./failures.js";

export const fetch = watchedFetch(fetchByHost);

/**
 * Call a tool by its exact names. The result has `successful`, `data` and `error`.
 * A failed result that the code doesn't check throws a `ToolError`.
 */
export function callTool(server, tool, args = {}) {
  return watch(`${server}.${tool}`, async (call) => {
    const held = beforeWrite(call, () => mayWrite(server, tool), args);
    if (held) await held;
    const request = { method: "call_tool", server, tool, arguments: withBase64(args) };
    return watchResult(call, await ask(request));
  });
}

/** Run a task on one or more models, and give the merged answer. */
export function spawn(task, options = {}) {
  const request = { method: "spawn", task, options: { mode: "single", ...options } };
  return watch("spawn", () => ask(request));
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
