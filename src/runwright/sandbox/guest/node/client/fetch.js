// The standard `fetch`, carried out by the host.
import { ask } from "./requests.js";

const NO_BODY = [204, 205, 304];
let lastId = 0;

/** Rejects with a TypeError, whose `outcome` and `errorCode` are those of a tool's result. */
export async function fetch(input, init) {
  const request = new Request(input, init);
  const body = Buffer.from(await request.arrayBuffer()).toString("base64");
  request.signal.throwIfAborted();
  const { url, method, redirect } = request;
  const id = ++lastId;
  const headers = [...request.headers];
  const order = { id, url, method, redirect, body, headers, header_charset: "latin-1" };
  const reply = await ask({ method: "fetch", order }, request.signal).catch(async (error) => {
    // The host must know, or it would send a retry of this request as a new one.
    if (request.signal.aborted) await ask({ method: "fetch", order: { id, give_up: true } });
    throw error;
  });
  if (reply.failure) {
    const details = { outcome: reply.outcome, errorCode: reply.error_code };
    throw Object.assign(new TypeError(reply.failure), details);
  }
  const content = NO_BODY.includes(reply.status) ? null : Buffer.from(reply.body, "base64");
  // A host may send a status that the constructor refuses.
  const status = Math.min(reply.status, 599);
  const response = new Response(content, { status, headers: reply.headers });
  return Object.defineProperties(response, {
    status: { value: reply.status },
    statusText: { value: reply.reason },
    url: { value: reply.url },
    redirected: { value: reply.redirected },
  });
}
