// A cell's requests to its broker. Several may be in flight.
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
    waiting.get(reply.id)?.(reply);
  });
  return opened;
}

const wellFormed = (_key, value) => (typeof value === "string" ? value.toWellFormed() : value);

export async function ask(request, signal) {
  const id = ++lastId;
  const line = JSON.stringify({ type: "call", id, request }, wellFormed) + "\n";
  socket ??= connect();
  socket.ref();
  try {
    const reply = await new Promise((resolve, reject) => {
      waiting.set(id, resolve);
      signal?.addEventListener("abort", () => reject(signal.reason));
      socket.write(line);
    });
    if ("error" in reply) throw new Error(reply.error);
    return reply.result;
  } finally {
    waiting.delete(id);
    // An idle connection must not keep the cell alive.
    if (waiting.size === 0) socket.unref();
  }
}
