// What a cell gets from `import { callTool, spawn } from "runwright"`.
import { Socket } from "node:net";
import { createInterface } from "node:readline";
import { CHANNEL } from "./link.js";

const waiting = new Map();
let lastId = 0;
let socket;

function connect() {
  const opened = new Socket({ fd: CHANNEL });
  createInterface({ input: opened }).on("line", (line) => {
    const reply = JSON.parse(line);
    waiting.get(reply.id)(reply);
    waiting.delete(reply.id);
    // An idle connection must not keep the cell alive.
    if (waiting.size === 0) opened.unref();
  });
  return opened;
}

const wellFormed = (_key, value) => (typeof value === "string" ? value.toWellFormed() : value);

async function ask(request) {
  const id = ++lastId;
  const line = JSON.stringify({ type: "call", id, request }, wellFormed) + "\n";
  socket ??= connect();
  socket.ref();
  const reply = await new Promise((resolve) => {
    waiting.set(id, resolve);
    socket.write(line);
  });
  if ("error" in reply) throw new Error(reply.error);
  return reply.result;
}

/** Call a tool by its exact names. The result has `successful`, `data` and `error`. */
export async function callTool(server, tool, args = {}) {
  return await ask({ method: "call_tool", server, tool, arguments: args });
}

/** Run a task on one or more models, and give the merged answer. */
export async function spawn(task, options = {}) {
  return await ask({ method: "spawn", task, options: { mode: "single", ...options } });
}
