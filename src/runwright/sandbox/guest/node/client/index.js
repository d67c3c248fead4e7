// What a cell gets from `import { callTool, fetch, spawn, ToolError } from "runwright"`.
import { sendCall } from "./calls.js";
import { watch, watchedFetch } from "./failures.js";
import { fetch as fetchByHost } from "./fetch.js";
import { ask } from "./requests.js";

export { ToolError } from "./failures.js";

export const fetch = watchedFetch(fetchByHost);

/**
 * Call a tool by its exact names. The result has `successful`, `data` and `error`.
 * A failed result that the code doesn't check throws a `ToolError`.
 */
export function callTool(server, tool, args = {}) {
  return watch(`${server}.${tool}`, (call) => sendCall(call, "call_tool", server, tool, args));
}

/** Run a task on one or more models, and give the merged answer. */
export function spawn(task, options = {}) {
  const request = { method: "spawn", task, options: { mode: "single", ...options } };
  return watch("spawn", () => ask(request));
}
