// A job's pages: the results of tests, the times of a cron expression, and the code editor.

import { drafts } from "./drafts.js";
import { ask, parse, released, send, whileBusy } from "./live.js";

const TYPING_PAUSE_MS = 250;
const editor = document.getElementById("editor");
const outcome = document.getElementById("tried");
let testedForm;

const notice = (tone, textContent) => Object.assign(document.createElement("p"), { className: `notice ${tone}`, textContent });

/** Posts a form without its key, since the same test may have another result a moment later. */
function post(form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  body.delete("once");
  const address = button.getAttribute("formaction") ?? form.getAttribute("action");
  return send(address, { method: "POST", body, headers: { "Runwright-Form": "1" } });
}

function keepEdit() {
  const { code, base, name } = editor.elements;
  drafts.keep(location.pathname, { code: code.value, base: base.value, name: name?.value });
}

function showRefusal({ status, message }) {
  const isDeleted = editor && status === 404 && message.startsWith("There is no saved tool");
  const refusal = Object.assign(notice("error", isDeleted ? "This job has been deleted. " : message), { role: "alert" });
  if (isDeleted) {
    // This address now has the editor of a new job, which opens with the draft.
    const link = { href: location.pathname, textContent: "Save this code as a new job", onclick: keepEdit };
    refusal.append(Object.assign(document.createElement("a"), link));
  }
  show(refusal);
}

function show(content) {
  outcome.replaceChildren(content);
  outcome.hidden = false;
  outcome.focus({ preventScroll: true });
  outcome.scrollIntoView({ block: "nearest" });
}

/** What was tested is no longer what the form has, so it can't be saved from here. */
function markStale() {
  testedForm = undefined;
  outcome.querySelector(".accept")?.remove();
  outcome.prepend(notice("warning", "You have changed something since. Try it again."));
}

async function test(form, button) {
  const typed = () => JSON.stringify([...new FormData(form)]);
  outcome.replaceChildren();
  const sent = typed();
  try {
    const result = parse(await (await post(form, button)).text());
    await released();
    const isStale = typed() !== sent;
    show(result);
    testedForm = form;
    if (isStale) markStale();
  } catch (error) {
    showRefusal(error);
  }
}

async function save(button) {
  const code = editor.elements.code.value;
  try {
    const response = await post(editor, button);
    editor.elements.code.defaultValue = code;
    if (drafts.get(location.pathname)?.code === code) drafts.drop(location.pathname);
    location.assign(response.headers.get("location"));
    await new Promise(() => {}); // Busy until the next page is there.
  } catch (error) {
    showRefusal(error);
  }
}

document.addEventListener(
  "submit",
  (event) => {
    const { target: form, submitter: button } = event;
    if (!(button?.dataset.shows || form === editor)) return;
    event.preventDefault();
    event.stopPropagation();
    if (!form.ariaBusy) whileBusy([form, button], () => (button.dataset.shows ? test(form, button) : save(button)));
  },
  { capture: true },
);

document.addEventListener("input", ({ target }) => {
  if (testedForm && target.form === testedForm && !outcome.contains(target)) markStale();
});

const times = document.getElementById("times");
if (times) {
  const { cron, timezone } = times.closest("form").elements;
  const query = () => String(new URLSearchParams({ cron: cron.value, timezone: timezone.value }));
  let timer;

  async function explain() {
    const asked = query();
    const html = await ask(`/cron?${asked}`).then((response) => response.text()).catch(() => "");
    await released();
    if (asked === query()) times.replaceChildren(parse(html));
  }

  for (const field of [cron, timezone]) {
    field.addEventListener("input", () => (clearTimeout(timer), (timer = setTimeout(explain, TYPING_PAUSE_MS))));
  }
  explain();
}

if (editor) {
  const { code, base, name } = editor.elements;
  const unsaved = document.getElementById("unsaved");
  const isChanged = () => code.value !== code.defaultValue;
  const isKept = () => drafts.get(location.pathname)?.code === code.value;

  function draw() {
    const count = code.value.split("\n").length;
    code.rows = count + 1;
    code.previousElementSibling.textContent = Array.from({ length: count }, (_, at) => at + 1).join("\n");
    const isBehind = base.value && editor.dataset.version && base.value !== editor.dataset.version;
    unsaved.hidden = !isChanged();
    unsaved.firstElementChild.textContent = isBehind
      ? `Your edit of version ${base.value} is not saved, and version ${editor.dataset.version} has come since.`
      : "Your edit is not saved.";
  }

  editor.addEventListener("input", ({ target }) => {
    if (target !== code && target !== name) return;
    if (isChanged()) keepEdit();
    else drafts.drop(location.pathname);
    draw();
  });

  // Enter keeps the indent. Only execCommand inserts text without breaking undo.
  code.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing || event.ctrlKey || event.metaKey) return;
    const before = code.value.slice(0, code.selectionStart);
    event.preventDefault();
    document.execCommand("insertText", false, `\n${before.slice(before.lastIndexOf("\n") + 1).match(/^[ \t]*/)[0]}`);
  });

  unsaved.querySelector("button").addEventListener("click", () => {
    [code.value, base.value] = [code.defaultValue, editor.dataset.version];
    code.dispatchEvent(new Event("input", { bubbles: true }));
    code.focus();
  });

  // The browser may have had no room for the draft, or another tab has put its own there.
  addEventListener("beforeunload", (event) => isChanged() && !isKept() && event.preventDefault());

  const draft = drafts.get(location.pathname);
  if (draft && !isChanged() && draft.code !== code.value) [code.value, base.value] = [draft.code, draft.base];
  if (name && draft?.name) name.value = draft.name;
  draw();

  const line = Number(location.hash.match(/^#L(\d+)$/)?.[1]);
  const lines = code.value.split("\n");
  if (line <= lines.length && line > 0 && !isChanged()) {
    const end = lines.slice(0, line).join("\n").length;
    code.focus({ preventScroll: true });
    code.setSelectionRange(end - lines[line - 1].trimStart().length, end);
    scrollBy(0, code.getBoundingClientRect().top + (code.clientHeight * line) / code.rows - innerHeight / 2);
  }
}
