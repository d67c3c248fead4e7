// What a cell gets from `import { callTool, fetch, spawn } from "runwright"`.
import { ask } from "./requests.js";

export { fetch } from "./fetch.js";

/** Call a tool by its exact names. The result has `successful`, `data` and `error`. */
export async function callTool(server, tool, args = {}) {
  return await ask({ method: "call_tool", server, tool, arguments: args });
}

/** Run a task on one or more models, and give the merged answer. */
export async function spawn(task, options = {}) {
  return await ask({ method: "spawn", task, options: { mode: "single", ...options } });
}
