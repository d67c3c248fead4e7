// Keeps what a person changes in an approval in sight, from the first key until it is sent.

import { drafts } from "./drafts.js";
import { isChanged } from "./forms.js";
import { parse, rearrange, send } from "./live.js";

const PAUSE_MS = 250;
const TEXTS = /^(arguments$|argument\.[^=]*$|reason$)/;

const live = document.getElementById("live");
const unsent = document.getElementById("unsent");
const timers = new WeakMap();

const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
/** A draft's key is `approval ID FORM`. */
const draftKeys = () => drafts.keys().filter((key) => key.startsWith("approval "));
const idOf = (key) => key.split(" ")[1];

/** Marks the changes inside a form's fold, where they could be out of sight when it is sent. */
function mark(form) {
  const fold = form.matches(".answers form") && form.querySelector("details");
  if (!fold) return;
  const changed = [...fold.querySelectorAll("input, textarea")].filter(isChanged);
  const button = form.querySelector("button");
  button.dataset.label ??= button.textContent;
  const addition = form.matches(".grant") ? "with your changes" : `(and ${changed[0]?.value} more)`;
  button.textContent = changed.length ? `${button.dataset.label} ${addition}` : button.dataset.label;
  const changes = form.querySelector(".changes");
  if (!changes) return;
  const discard = form.querySelector("[type=reset]");
  if (!changed.length && document.activeElement === discard) fold.querySelector("summary").focus();
  form.querySelector(".refusal")?.remove();
  changes.hidden = discard.hidden = !changed.length;
  changes.lastChild.ariaBusy = "true";
  clearTimeout(timers.get(form));
  timers.set(form, changed.length && setTimeout(preview, PAUSE_MS, form, changes.lastChild));
  if (!changed.length) changes.lastChild.replaceChildren();
}

async function preview(form, place) {
  const [timer, body] = [timers.get(form), new URLSearchParams(new FormData(form))];
  body.delete("once");
  const shown = await send("/approvals/preview", { method: "POST", body })
    .then(async (response) => parse(await response.text()))
    .catch(({ message }) => make("p", { textContent: message }));
  await rearrange(() => {
    if (timers.get(form) !== timer) return;
    place.replaceChildren(shown);
    place.ariaBusy = null;
  });
}

/** Gives back what was typed for approvals that have ended without it. */
function showUnsent() {
  const waiting = new Set(live.dataset.waiting.split(" "));
  const shown = new Set([...unsent.children].map(({ dataset }) => dataset.key));
  for (const key of draftKeys().filter((key) => !waiting.has(idOf(key)) && !shown.has(key))) {
    const texts = Object.entries(drafts.get(key)).filter(([name, text]) => TEXTS.test(name) && text);
    if (!texts.length) continue;
    const notice = make("div", { className: "notice warning stack" });
    const link = make("a", { href: `/approvals?id=${idOf(key)}`, textContent: "See what became of it" });
    const sentence = make("p", { textContent: "An approval ended without what you had typed for it. " });
    const dismiss = make("button", { textContent: "Dismiss", onclick: () => (drafts.drop(key), notice.remove()) });
    sentence.append(link);
    notice.dataset.key = key;
    notice.append(sentence, ...texts.map(([, text]) => make("pre", { textContent: text })), dismiss);
    unsent.append(notice);
  }
}

// A new rule must not send a call that has another answer under way, here or in another tab.
document.addEventListener("formdata", ({ target, formData }) => {
  if (!target.matches(".grant, .choice[action$=approve]")) return;
  const here = [...live.querySelectorAll("[data-draft][data-changed]")].map(({ dataset }) => dataset.draft);
  formData.set("spared", [...new Set([...here, ...draftKeys()].map(idOf))].join());
});
document.addEventListener("draft", ({ target }) => mark(target));
live.querySelectorAll("[data-changed]").forEach(mark);

// Another tab may be sending that draft, and drops it when it has its answer.
new MutationObserver(() => setTimeout(rearrange, 4 * PAUSE_MS, showUnsent)).observe(live, { attributeFilter: ["data-waiting"] });
showUnsent();
