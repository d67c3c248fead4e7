// The guest's end of the pipe to the host: JSON lines on descriptor 3.
import { readSync, writeSync } from "node:fs";

export const CHANNEL = 3;

export function send(message) {
  const data = Buffer.from(JSON.stringify(message) + "\n");
  for (let sent = 0; sent < data.length; ) sent += writeSync(CHANNEL, data, sent);
}

// Blocks. The host sends nothing after an order until it is answered.
export function readOrder() {
  const chunks = [];
  while (chunks.at(-1)?.at(-1) !== 10) {
    const chunk = Buffer.allocUnsafe(65536);
    const size = readSync(CHANNEL, chunk);
    if (size === 0) process.exit(0);
    chunks.push(chunk.subarray(0, size));
  }
  return JSON.parse(Buffer.concat(chunks));
}
