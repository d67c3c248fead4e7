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
    return watchResult(call, await ask({ method: "call_tool", server, tool, arguments: args }));
  });
}

/** Run a task on one or more models, and give the merged answer. */
export function spawn(task, options = {}) {
  const request = { method: "spawn", task, options: { mode: "single", ...options } };
  return watch("spawn", () => ask(request));
}

// The host refuses the question for a tool that is not offered.
async function mayWrite(server, tool) {
  return !(await ask({ method: "only_reads", server, tool }).catch(() => false));
}
