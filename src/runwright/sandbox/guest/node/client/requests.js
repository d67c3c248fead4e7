// A cell's requests to its broker. Several may be in flight.
import { readSync } from "node:fs";
import { Socket } from "node:net";
import { StringDecoder } from "node:string_decoder";
import { CHANNEL } from "./link.js";

const waiting = new Map();
const decoder = new StringDecoder();
let unfinishedLine = "";
let lastId = 0;
let socket;

const connect = () => new Socket({ fd: CHANNEL }).on("data", receive);

function receive(chunk) {
  const lines = decoder.write(chunk).split("\n");
  lines[0] = unfinishedLine + lines[0];
  unfinishedLine = lines.pop();
  for (const line of lines) {
    const reply = JSON.parse(line);
    waiting.get(reply.id)?.(reply);
  }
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

const answers = new Map();

/**
 * Asks where JavaScript can't await, as for an object's keys. An answer is reused until the code
 * next awaits, since listing an object asks once for each key.
 */
export function askAndBlock(request) {
  const key = JSON.stringify(request);
  if (!answers.has(key)) {
    answers.set(key, blockForReply(request));
    queueMicrotask(() => answers.delete(key));
  }
  const reply = answers.get(key);
  if ("error" in reply) throw new Error(reply.error);
  return reply.result;
}

function blockForReply(request) {
  socket ??= connect().unref();
  const id = ++lastId;
  socket.write(encode({ type: "call", id, request }) + "\n");
  if (socket.writableLength > 0) throw new Error("A large call is being sent. Await it first.");
  let reply;
  waiting.set(id, (received) => (reply = received));
  const chunk = Buffer.allocUnsafe(65536);
  while (!reply) {
    try {
      const size = readSync(CHANNEL, chunk);
      if (size === 0) process.exit(1);
      receive(chunk.subarray(0, size));
    } catch (error) {
      if (error.code !== "EAGAIN") throw error;
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1); // Sleep for 1 ms.
    }
  }
  waiting.delete(id);
  return reply;
}
