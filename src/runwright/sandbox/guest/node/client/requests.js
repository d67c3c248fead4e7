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

// A replacer is slow, so it is used only for text that may have half of a surrogate pair.
function encode(message) {
  const text = JSON.stringify(message);
  return text.includes("\\ud") ? JSON.stringify(message, wellFormed) : text;
}

export async function ask(request, signal) {
  const id = ++lastId;
  const line = encode({ type: "call", id, request }) + "\n";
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
