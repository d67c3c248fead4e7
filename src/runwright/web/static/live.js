// Polls the server, and patches the page with its answers.

const connection = document.getElementById("connection");
const problem = document.getElementById("problem");
const PATIENCE_MS = 30_000;
const RETRY_MS = 1500;
const LONGEST_PRESS_MS = 2000;
const SETTLING_MS = 600;
const UNREACHABLE = "The server can't be reached.";
const MEANINGS = {
  401: "You are signed out. Sign in again in another tab, and this one goes on.",
  404: "This has been deleted.",
};

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** A GET, or with a body a POST of JSON. The server does a POST once for each key. */
export function ask(path, body, key = crypto.getRandomValues(new Uint32Array(4)).join("-")) {
  if (!body) return send(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  const headers = { "Content-Type": "application/json", "Idempotency-Key": key };
  return send(path, { method: "POST", body: JSON.stringify(body), headers });
}

/** Fetches the current page again. A refusal still comes as JSON. */
export async function fetchPage() {
  const options = { signal: AbortSignal.timeout(PATIENCE_MS), headers: { Accept: "text/html, application/json" } };
  return parse(await (await send(location.pathname + location.search, options)).text());
}

/** Anything but success throws a Refusal. */
export async function send(path, options) {
  const headers = { Accept: "application/json", "Runwright-User": encodeURIComponent(document.body.dataset.user), ...options.headers };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Refusal(0, UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 412) location.reload(); // Another user has signed in since.
  const { error } = await response.json().catch(() => ({}));
  throw new Refusal(response.status, error?.message ?? error ?? UNREACHABLE);
}

export async function whileBusy(elements, work) {
  const mark = (value) => elements.forEach((element) => element && (element.ariaBusy = value));
  mark("true");
  try {
    return await work();
  } finally {
    mark(null);
  }
}

/** Gives a function that shows a message and perhaps a link in that notice. An empty message hides it. */
function messagesIn(notice) {
  notice.addEventListener("click", ({ target }) => target.closest("button, a") && (notice.hidden = true));
  return (message, link) => {
    notice.firstElementChild.replaceChildren(message, ...(link ? [" ", Object.assign(document.createElement("a"), link)] : []));
    notice.hidden = !message;
  };
}

const news = Object.assign(problem.cloneNode(true), { id: "news", className: "notice", role: "status" });
problem.before(news);
export const report = messagesIn(problem);
export const tell = messagesIn(news);

/**
 * Calls `refresh` while the tab is in view, for as long as it gives the milliseconds until the next
 * call. Gives a function that calls it at once. Calls never overlap, so answers come in order.
 */
export function keepFresh(refresh, firstPause) {
  let timer = setTimeout(now, firstPause);
  let latest = Promise.resolve();

  async function once() {
    clearTimeout(timer);
    const started = performance.now();
    let pause = RETRY_MS;
    try {
      pause = await refresh();
      connection.hidden = true;
    } catch (error) {
      const cause = error.status ? error.message : UNREACHABLE;
      connection.textContent = MEANINGS[error.status] ?? `Connection lost. ${cause} Trying again…`;
      connection.hidden = false;
      if (error.status === 404) pause = 0;
    }
    // A page that is slow to make is asked for less often.
    const rest = Math.min(3 * (performance.now() - started), PATIENCE_MS / 3);
    if (pause && !document.hidden) timer = setTimeout(now, Math.max(pause, rest));
  }

  function now() {
    return (latest = latest.then(once));
  }

  document.addEventListener("visibilitychange", () => document.hidden || now());
  return now;
}

let press = null;

addEventListener("pointerdown", () => {
  const ended = new Promise((resolve) => {
    setTimeout(resolve, LONGEST_PRESS_MS); // A menu or a scroll bar may keep the release to itself.
    for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => setTimeout(resolve), { once: true });
  }).then(() => press === ended && (press = null));
  press = ended;
});

/** Waits for the end of a click that is under way, which would miss its button if the page moved. */
export async function released() {
  while (press) await press;
}

/** Makes a change. A button that it adds or moves takes no click for a moment, since that was aimed at something else. */
export async function rearrange(change) {
  await released();
  const places = () => new Map([...document.querySelectorAll("main button")].map((button) => [button, button.getBoundingClientRect()]));
  const before = places();
  change();
  for (const [button, { x, y, height }] of places()) {
    const old = before.get(button);
    if (!old || Math.hypot(x - old.x, y - old.y) > height / 2) button.animate({ pointerEvents: ["none", "none"] }, SETTLING_MS);
  }
}

export function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

/** What a form acts on. */
export function identityOf(form) {
  const fixed = [...form.querySelectorAll("[type=hidden]:not([name=once])")].map(({ value }) => value);
  return [form.getAttribute("action"), form.getAttribute("id"), ...fixed].join(" ");
}

/** Makes `old` like `fresh` in place, so that focus, scrolling, typed text and what is unfolded all stay. */
export function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.nodeType !== Node.ELEMENT_NODE) return old.replaceWith(fresh);
  if (old.nodeName === "FORM" && identityOf(old) !== identityOf(fresh)) return old.replaceWith(fresh);
  if ("touched" in old.dataset) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "aria-busy" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const ids = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...old.children].filter(({ id }) => id && !ids.has(id))) {
    // The blank after it goes too, or the next element would be out of step, and be replaced.
    if (child.nextSibling?.nodeType === Node.TEXT_NODE && !child.nextSibling.data.trim()) child.nextSibling.remove();
    child.remove();
  }
  let place = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    if (!place || (place.id || "") !== (child.id || "")) {
      old.insertBefore(child, place);
    } else {
      const next = place.nextSibling;
      morph(place, child);
      place = next;
    }
  }
  while (place?.nextSibling) place.nextSibling.remove();
  place?.remove();
}
