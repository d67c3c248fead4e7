// Started ahead of need. Waits for one cell, and runs it as if Node had been started on it.
import { Console } from "node:console";
import { Writable } from "node:stream";
import { pathToFileURL } from "node:url";
import { reportUnchecked, watchedFetch } from "./client/failures.js";
import { readOrder, send } from "./client/link.js";

// Otherwise process.exit() drops what a full pipe has not taken yet.
for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking?.(true);

// Load now what nearly every cell needs.
new Console(new Writable({ write: (_chunk, _encoding, done) => done() })).log("%s", "", { a: [1] });
process.stdout.write("");
await import("./warm-up.mjs");

send({ type: "ready" });
const order = readOrder();

if (order.network === "pairs") globalThis.fetch = (await import("./client/index.js")).fetch;
if (order.network === "proxy") globalThis.fetch = watchedFetch(globalThis.fetch);

// Tearing Node down takes longer than most cells, so a clean end is reported before that.
const emit = process.emit;
process.emit = function (event, ...values) {
  const listened = emit.call(this, event, ...values);
  if (event === "exit" && reportUnchecked(Boolean(values[0]))) process.exitCode = values[0] || 1;
  if (event === "exit" && finished && values[0] === 0 && !process.exitCode) {
    try {
      send({ type: "done", token: order.token, exit_code: 0 });
    } catch {
      // The host learns of the exit anyway.
    }
  }
  return listened;
};

let finished = false;
process.argv[1] = order.path;
await import(pathToFileURL(order.path));
finished = true;
