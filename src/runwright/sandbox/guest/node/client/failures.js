// Turns a failed call that the code never looked at into a ToolError. It is thrown when the code
// reads the result's data, before its next write, or at its end.
import { readFileSync } from "node:fs";
import { inspect } from "node:util";

// Code has looked at a failure once it has read one of these fields.
const RESULT_CHECKS = ["successful", "error", "outcome", "error_code"];
const RESPONSE_CHECKS = ["ok", "status", "statusText"];
const RESPONSE_BODY = ["arrayBuffer", "blob", "body", "bytes", "formData", "json", "text"];
// These match `const { data, error } = result` and `log(await reply.text(), reply.status)`.
const DATA_WITH_A_CHECK =
  /^.*\bdata\s*(:\s*\w+\s*)?(=[^,;]*)?(,|\?\?|\|\|)[^;}]*\b(successful|error(_code)?|outcome)\b/;
const BODY_WITH_A_CHECK = /^.*\.(json|text)\(\)[^;\n]*\.(ok|status|statusText)\b/;
// These parts of a URL may hold a key, so errors leave them out.
const LOGIN_OR_QUERY = /(?<=\/\/)[^/?]*@|[?#].*/gs;
const OWN_FOLDER = new URL(".", import.meta.url).href;
const MOST_REASON_CHARACTERS = 3000;
const MOST_LISTED = 3;

const unchecked = new Set();
const unawaited = new Map(); // From a promise to its call.
const inFlight = new Set();
let batch;

/** `outcome` is `refused` if nothing was sent, and `unknown` if a write may have taken effect. */
export class ToolError extends Error {
  constructor(message, outcome = "failed", errorCode = null) {
    super(message);
    Object.assign(this, { outcome, errorCode });
  }
}
ToolError.prototype.name = "ToolError";

// `await` calls `then` on a subclass of Promise, which tells us that the code waits for the call.
class CallPromise extends Promise {
  static [Symbol.species] = Promise;

  then(...handlers) {
    unawaited.delete(this);
    return super.then(...handlers);
  }
}

/** Starts `send(call)`, and notes whether the code awaits it. */
export function watch(name, send) {
  // Calls that overlap are one batch, whose results the code usually gets as one array.
  if (inFlight.size === 0) batch = { first: undefined, isBeingChecked: false };
  const call = { name, batch, isSent: true };
  batch.first ??= call;
  noteStack(call);
  const promise = new CallPromise((resolve, reject) => {
    const sent = send(call);
    if (call.isSent) inFlight.add(call);
    const fulfil = (value) => {
      inFlight.delete(call);
      resolve(value);
    };
    sent.then(fulfil, (error) => {
      inFlight.delete(call);
      unawaited.delete(promise); // Node itself reports a rejection that nobody handles.
      reject(error);
    });
  });
  unawaited.set(promise, call);
  return promise;
}

/**
 * Gives a promise that rejects if an unchecked failure stops this call, or else nothing.
 * While other calls are in flight, the code may be waiting to check their results together.
 */
export function beforeWrite(call, mayWrite, values) {
  if (unchecked.size === 0 || inFlight.size > 0) return undefined;
  JSON.stringify(values); // To pass a failed result on whole counts as a check.
  const failed = [...unchecked].find((each) => !each.batch.isBeingChecked);
  if (!failed) return undefined;
  call.isSent = false;
  return mayWrite().then((isWrite) => {
    if (!isWrite || failed.isChecked) return void inFlight.add(call);
    console.error(`Not sent: ${call.name}`); // The code may swallow the error.
    throw errorOf(failed, `Nothing checked that call, so ${call.name} was not sent.`);
  });
}

export function watchResult(call, result) {
  if (result.successful !== false) return noteReply(call, result, RESULT_CHECKS);
  const { error, outcome, error_code: errorCode } = result;
  const what = { refused: "was refused", unknown: "got no answer" }[outcome] ?? "failed";
  const reason = shorten(String(error).trim(), MOST_REASON_CHARACTERS);
  call.failure = [`${call.name} ${what}: ${reason}`, outcome, errorCode];
  return noteReply(call, result, RESULT_CHECKS, ["data"], DATA_WITH_A_CHECK);
}

/** Wraps a `fetch`, so that an error status counts as a failed call. */
export function watchedFetch(fetch) {
  return (input, init) => {
    const method = String(init?.method ?? input?.method ?? "GET").toUpperCase();
    const url = String(input?.url ?? input).replace(LOGIN_OR_QUERY, "");
    return watch(`${method} ${url.slice(0, 200)}`, async (call) => {
      const held = !["GET", "HEAD"].includes(method) && beforeWrite(call, async () => true);
      if (held) await held;
      const response = await fetch(input, init);
      if (response.status < 400) return noteReply(call, response, RESPONSE_CHECKS);
      const parts = [`HTTP ${response.status} ${response.statusText}`, await startOf(response)];
      call.failure = [`${call.name} failed: ${parts.filter(Boolean).join(": ")}`];
      return noteReply(call, response, RESPONSE_CHECKS, RESPONSE_BODY, BODY_WITH_A_CHECK);
    });
  };
}

/** Prints what the code has left unchecked or never awaited. Returns whether there is any. */
export function reportUnchecked(hasFailed) {
  const left = [...unchecked];
  for (const call of unawaited.values()) {
    if (call.failure || (hasFailed && inFlight.has(call))) continue;
    const [fate, outcome] = inFlight.has(call) ? ["may have been", "unknown"] : ["was", "ok"];
    call.failure = [`${call.name} was called without await. It ${fate} sent anyway.`, outcome];
    left.push(call);
  }
  for (const call of hasFailed ? [] : inFlight) {
    if (call.failure) continue;
    const fate = "was still running when the code ended, and may have taken effect.";
    call.failure = [`${call.name} ${fate}`, "unknown"];
    left.push(call);
  }
  if (left.length > MOST_LISTED) console.error(`${left.length} calls were left unchecked.`);
  // The first one is printed last, since a failed run's summary is its last line.
  for (const call of left.slice(0, MOST_LISTED).reverse()) {
    const frame = framesOf(call).find((each) => !each.includes(OWN_FOLDER)) ?? "";
    console.error(`ToolError: ${call.failure[0]} ${frame}`.replace(/\s+/g, " "));
  }
  unchecked.clear();
  unawaited.clear();
  return left.length > 0;
}

// Every call pays for this, so it takes only the nearest frames.
function noteStack(call) {
  const { stackTraceLimit } = Error;
  Error.stackTraceLimit = 2;
  Error.captureStackTrace(call, watch);
  Error.stackTraceLimit = stackTraceLimit;
}

function noteReply(call, reply, checks, data, withACheck) {
  const { batch } = call;
  if (call === batch.first) batch.firstReply = { reply, checks };
  if (call.failure) {
    unchecked.add(call);
    batch.hasFailure = true;
    const restoreData = intercept(reply, data ?? [], (getter) => {
      if (!withACheck.test(sourceAtCallerOf(getter))) throw errorOf(call, "", getter);
    });
    onCheck(reply, checks, () => {
      restoreData();
      unchecked.delete(call);
      call.isChecked = batch.isBeingChecked = true;
    });
  }
  // Code that has checked the first result of a batch is taken to be going through all of them.
  if (batch.hasFailure && batch.firstReply && !batch.first.failure) {
    onCheck(batch.firstReply.reply, batch.firstReply.checks, () => (batch.isBeingChecked = true));
    batch.firstReply = undefined;
  }
  return reply;
}

// Calls `listener` once, when code reads one of the fields or prints the object.
function onCheck(object, fields, listener) {
  const restore = intercept(object, [...fields, inspect.custom], () => {
    restore();
    listener();
  });
}

// Calls `listener` before each read of the fields, until the returned function is called.
function intercept(object, fields, listener) {
  if (!Object.isExtensible(object)) return () => {};
  const originals = fields.map((field) => [field, Object.getOwnPropertyDescriptor(object, field)]);
  for (const [field, own] of originals) {
    const get = () => {
      listener(get);
      return own ? own.value : Reflect.get(Object.getPrototypeOf(object), field, object);
    };
    const set = (value) => own && (own.value = value);
    Object.defineProperty(object, field, { get, set, configurable: true });
  }
  return () => {
    for (const [field, own] of originals) {
      if (own) Reflect.defineProperty(object, field, own);
      else Reflect.deleteProperty(object, field);
    }
  };
}

// The error's stack is that of the call, or else of whatever called `thrower`.
function errorOf(call, remark = "", thrower = undefined) {
  unchecked.delete(call);
  const [message, outcome, errorCode] = call.failure;
  const error = new ToolError(`${message}\n${remark}`.trim(), outcome, errorCode);
  if (thrower) Error.captureStackTrace(error, thrower);
  else error.stack = [`${error}`, ...framesOf(call)].join("\n");
  return error;
}

export const framesOf = (call) => String(call.stack).split("\n").slice(1);

// The source from the line that called the function, for a few lines on.
function sourceAtCallerOf(called) {
  const { prepareStackTrace } = Error;
  try {
    Error.prepareStackTrace = (_error, sites) => sites;
    const holder = {};
    Error.captureStackTrace(holder, called);
    const [site] = holder.stack;
    const lines = readFileSync(new URL(site.getFileName(), "file:"), "utf8").split("\n");
    return lines.slice(site.getLineNumber() - 1, site.getLineNumber() + 10).join("\n");
  } catch {
    return ""; // The caller has no file, as with `eval`.
  } finally {
    Error.prepareStackTrace = prepareStackTrace;
  }
}

// The beginning of an error's body, which has the server's reason. A slow one is not waited for.
async function startOf(response) {
  const reader = response.clone().body?.getReader();
  const late = new Promise((resolve) => setTimeout(resolve, 1000).unref());
  const piece = await Promise.race([reader?.read().catch(() => {}), late]);
  reader?.cancel().catch(() => {});
  return new TextDecoder().decode(piece?.value?.subarray(0, 500)).trim();
}

function shorten(text, limit) {
  if (text.length <= limit) return text;
  return `${text.slice(0, limit / 2)}\n[...]\n${text.slice(-limit / 2)}`;
}
