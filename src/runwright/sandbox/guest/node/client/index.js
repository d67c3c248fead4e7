// What a cell gets from `import { callTool, fetch, spawn, ToolError } from "runwright"`.
import { beforeWrite, watch, watchResult } from "./failures.js";
import { ask } from "./requests.js";

export { ToolError } from "./failures.js";
export { fetch } from "./fetch.js";

/**
 * Call a tool by its exact names. The result has `successful`, `data` and `error`.
 * A failed result that the code doesn't check throws a `ToolError`.
 */
export function callTool(server, tool, args = {}) {
  return watch(`${server}.${tool}`, async (call) => {
    const mayWrite = async () => !(await ask({ method: "only_reads", server, tool }).catch(() => 0));
    const held = beforeWrite(call, mayWrite, args);
    if (held) await held;
    return watchResult(call, await ask({ method: "call_tool", server, tool, arguments: args }));
  });
}

/** Run a task on one or more models, and give the merged answer. */
export function spawn(task, options = {}) {
  return watch("spawn", () => ask({ method: "spawn", task, options: { mode: "single", ...options } }));
}
