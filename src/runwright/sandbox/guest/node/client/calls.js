// Sends a tool call, in a way that turns its failure into an error unless the code checks it.
import { beforeWrite, watchResult } from "./failures.js";
import { ask } from "./requests.js";

/** `call` comes from `watch`. `method` is the host's `call_tool` or `call_function`. */
export async function sendCall(call, method, server, tool, args) {
  const held = beforeWrite(call, () => mayWrite(server, tool), args);
  if (held) await held;
  return watchResult(call, await ask({ method, server, tool, arguments: args }));
}

// The host refuses the question for a tool that is not offered.
async function mayWrite(server, tool) {
  return !(await ask({ method: "only_reads", server, tool }).catch(() => false));
}
