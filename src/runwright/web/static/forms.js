// Sends forms that have `once()` without leaving the page, and keeps their text as a draft.

import { drafts } from "./drafts.js";
import { identityOf, report, send, whileBusy } from "./live.js";

const TYPED = "textarea, select, input:not([type=hidden], [type=password], [type=file], [type=submit])";
const OUTDATED = "What is stored has changed since you typed this, and saving could undo that. Check your text, or discard it.";

const isOurs = (form) => Boolean(form?.querySelector("[name=once]"));
const isChoice = (field) => field.type === "radio" || field.type === "checkbox";
const nameOf = (field) => (isChoice(field) ? `${field.name}=${field.value}` : field.name);
const keyOf = (form) => form.dataset.draft ?? `${location.pathname}${location.search} ${identityOf(form)}`;

/** Whether a field differs from what the server put into it. */
export function isChanged(field) {
  if (isChoice(field)) return field.checked !== field.defaultChecked;
  if (!field.options) return field.value !== field.defaultValue;
  return field.selectedIndex !== Math.max(0, [...field.options].findIndex((option) => option.defaultSelected));
}

/** Marks a form that has changes, tells the page's scripts, and gives the changed fields. */
function noteChanges(form) {
  const changed = [...form.querySelectorAll(TYPED)].filter(isChanged);
  form.dataset.touched = "";
  form.toggleAttribute("data-changed", changed.length > 0);
  form.dispatchEvent(new Event("draft", { bubbles: true }));
  return changed;
}

function keep(form) {
  if (!isOurs(form)) return;
  const values = noteChanges(form).map((field) => [nameOf(field), isChoice(field) ? field.checked : field.value]);
  // A form that edits something stored names that in `replaces`. The draft keeps the one it began with.
  const replaces = drafts.get(keyOf(form))?.replaces ?? form.elements.replaces?.value;
  if (values.length) drafts.keep(keyOf(form), { ...Object.fromEntries(values), replaces });
  else drafts.drop(keyOf(form));
}

export function restoreDrafts() {
  for (const form of [...document.forms].filter(isOurs)) {
    const draft = !("touched" in form.dataset) && drafts.get(keyOf(form));
    if (!draft) continue;
    for (const field of form.querySelectorAll(TYPED)) {
      const [property, value] = [isChoice(field) ? "checked" : "value", draft[nameOf(field)]];
      if (value === undefined || value === field[property]) continue;
      field[property] = value;
      field.closest("details")?.setAttribute("open", "");
    }
    if (!noteChanges(form).length) drafts.drop(keyOf(form));
    else if (draft.replaces !== form.elements.replaces?.value) explain(form, OUTDATED, "warning");
  }
}

function explain(form, textContent, tone) {
  form.prepend(Object.assign(document.createElement("p"), { className: `notice ${tone} refusal`, role: "alert", textContent }));
}

/** Shows an error, inside the form if there is something to correct there. */
function refuse(form, message) {
  if (!form.querySelector(`${TYPED}, [type=file]`)) return report(message);
  explain(form, message, "error");
  form.firstChild.scrollIntoView({ block: "nearest" });
}

function go(address) {
  const next = new URL(address, location);
  const isHere = next.pathname === location.pathname && next.search === location.search;
  if (!isHere) return location.assign(next);
  history.replaceState(null, "", next);
  location.reload();
}

async function submit(form, button) {
  const fields = new FormData(form, button);
  const body = form.enctype === "multipart/form-data" ? fields : new URLSearchParams(fields);
  const address = button?.getAttribute("formaction") ?? form.getAttribute("action");
  form.dataset.touched = "";
  form.querySelector(".refusal")?.remove();
  report("");
  try {
    const response = await send(address, { method: "POST", body, headers: { "Runwright-Form": "1" } });
    drafts.drop(keyOf(form));
    go(response.headers.get("location") ?? location.href);
  } catch (error) {
    // The address then shows the sign-in form, which leads back here.
    if (error.status !== 401) return refuse(form, error.message);
    location.reload();
  }
  await new Promise(() => {}); // Busy until the next page is there.
}

document.addEventListener("input", ({ target }) => keep(target.form));
document.addEventListener("reset", ({ target: form }) => {
  form.querySelector(".refusal")?.remove();
  setTimeout(keep, 0, form); // The fields are reset after this event.
});
document.addEventListener("submit", (event) => {
  const { target: form, submitter: button } = event;
  if (form.matches(".account")) drafts.dropAll();
  if (!isOurs(form)) return;
  event.preventDefault();
  if (!form.ariaBusy) whileBusy([form, button], () => submit(form, button));
});

// From the browser's cache of pages, a form would come back busy and with a key that is used up.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
restoreDrafts();
