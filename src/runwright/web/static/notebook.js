// A notebook: follows what any process changes, and sends what the person does.

import { activate, refillFrames } from "./active.js";
import { drafts } from "./drafts.js";
import { Editor, editors, nameOf, sourceOf } from "./editor.js";
import { ask, keepFresh, morph, parse, released, report, send, tell, whileBusy } from "./live.js";
import { reloadImages } from "./prose.js";
import "./uploads.js";

const notebook = document.getElementById("notebook");
const list = document.getElementById("cells");
const heading = notebook.querySelector("h1");
const base = notebook.dataset.path;
const [timeout, pastErrors, filename] = ["timeout", "past-errors", "filename"].map((id) => document.getElementById(id));
const POLL_MS = 400;
const DOUBLE_CLICK_MS = 250;
const TAB_SWITCH_MS = 300;
const NOT_STORED = ".deleted, .pending";

const pathOf = (cell) => `${base}/cells/${cell.dataset.id}`;
const byId = (id) => document.getElementById(`cell-${id}`);
const indexOf = (cell) => [...list.children].filter((each) => each === cell || !each.matches(NOT_STORED)).indexOf(cell);
const limit = () => ({ timeout: timeout.valueAsNumber || null });
const linkTo = (cell) => ({ href: `#${cell.id}`, textContent: "Show the cell" });
const control = (name) => notebook.querySelector(`[data-do=${name}]`);

/** The cell that the error message is about. The message goes when that cell is all right. */
let troubled = null;

function reportAbout(cell, message) {
  troubled = cell;
  report(message, cell && linkTo(cell));
}

const highlighter = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach(({ target }) => highlight(target)),
  { rootMargin: "600px" },
);

async function highlight(cell) {
  highlighter.unobserve(cell);
  const response = await ask(`${pathOf(cell)}/source`).catch(() => null);
  const fresh = response && parse(await response.text()).firstElementChild;
  await released();
  if (fresh?.textContent === sourceOf(cell)) morph(cell.querySelector(".source"), fresh);
}

function highlightWhenSeen() {
  for (const source of list.querySelectorAll("[data-plain]")) highlighter.observe(source.closest(".cell"));
}

function update(fresh) {
  const cell = byId(fresh.dataset.id);
  if (!cell) return list.append(fresh);
  const isBack = cell.matches(".deleted");
  cell.classList.remove("deleted");
  cell.dataset.version = fresh.dataset.version;
  cell.ariaLabel = fresh.getAttribute("aria-label");
  for (const part of [".bar", ".view", ".output"]) morph(cell.querySelector(part), fresh.querySelector(part));
  editors.get(cell)?.follow(isBack);
  noteFailure(cell);
}

/** Reports the first failure that the person can't see. */
function noteFailure(cell) {
  const state = cell.querySelector(".state")?.dataset.state;
  if (!["failed", "timed out", "interrupted"].includes(state)) return cell === troubled && !editors.has(cell) && reportAbout(null, "");
  const { top } = cell.getBoundingClientRect();
  if (!troubled && (top < 0 || top > innerHeight - 100)) reportAbout(cell, `${nameOf(cell)} ${state === "interrupted" ? "was interrupted" : state}.`);
}

/** Makes a cell that the server doesn't have. */
function blankCell(id, type, state) {
  const cell = document.getElementById("blank").content.firstElementChild.cloneNode(true);
  cell.id = `cell-${id}`;
  cell.classList.add(state);
  Object.assign(cell.dataset, { id, type });
  return cell;
}

function markDeleted(cell) {
  cell.classList.remove("conflict", "pending");
  cell.classList.add("deleted");
  if (!editors.has(cell)) cell.remove();
  else if (!editors.get(cell).isChanged) editors.get(cell).close();
}

/** The output of a cell that was seen running stays scrolled to its end. */
function followOutputs() {
  for (const state of list.querySelectorAll("[data-state=running]")) state.closest(".cell").classList.add("followed");
}

function arrange(order) {
  const ids = new Set(order);
  [...list.children].filter((each) => !ids.has(each.dataset.id) && !each.matches(".pending")).forEach(markDeleted);
  const focused = document.activeElement;
  let place = list.firstElementChild;
  for (const cell of order.map(byId).filter(Boolean)) {
    while (place !== cell && place?.matches(NOT_STORED)) place = place.nextElementSibling;
    if (cell === place) place = place.nextElementSibling;
    else refillFrames(list.insertBefore(cell, place));
  }
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

const refresh = keepFresh(async () => {
  const changes = await (await ask(`${base}/changes?since=${notebook.dataset.revision}`)).json();
  const fresh = parse(changes.html);
  await released();
  if (fresh.querySelector(".output a[download]")) reloadImages();
  [...fresh.children].forEach(update);
  if (changes.order) arrange(changes.order);
  if (changes.html) highlightWhenSeen(), followOutputs();
  morph(document.getElementById("kernel"), parse(changes.kernel).firstElementChild);
  for (const cell of list.querySelectorAll(".asking, .followed")) cell.classList.toggle("asking", changes.asking.includes(cell.dataset.id));
  control("runAll").disabled = changes.is_busy;
  control("stopAll").hidden = !changes.is_busy;
  if (heading.textContent !== changes.title) [heading.textContent, document.title] = [changes.title, `${changes.title} · runwright`];
  notebook.dataset.revision = changes.revision;
  for (const [cell, editor] of editors) if (editor.wasCutOff) act("settle", cell);
  return POLL_MS;
}, POLL_MS);

function edit(cell, caret) {
  const { area } = editors.get(cell) ?? new Editor(cell, pathOf(cell));
  if (caret !== undefined) area.setSelectionRange(caret, caret);
  area.focus({ preventScroll: caret !== undefined });
}

/** Saves the cell, and closes its editor unless the person is still in it. */
async function settle(cell) {
  const editor = editors.get(cell);
  if (!editor) return true;
  const isSaved = await editor.save();
  if (isSaved && cell === troubled) reportAbout(null, "");
  await refresh();
  await released();
  if (isSaved && !editor.isChanged && document.activeElement !== editor.area) editor.close();
  return isSaved;
}

/** Saves those cells first. If one can't be saved, says why nothing was `done`. */
async function areSaved(cells, done) {
  for (const cell of cells) {
    if (await settle(cell)) continue;
    const why = editors.get(cell)?.wasCutOff ? "could not be saved. Your text is kept: try again when the server is back" : "is not saved. Choose first what becomes of it";
    reportAbout(cell, `Nothing was ${done}, since an edit ${why}.`);
    return false;
  }
  return true;
}

/** Closes a cell's editor. An unsaved edit goes into the history. */
async function discard(cell) {
  const editor = editors.get(cell);
  if (editor?.isChanged && editor.area.value.trim()) {
    await editor.setAside();
    tell("Your text is kept in", { href: `${base}/history`, textContent: "History" });
  }
  editor?.close();
}

/** Asks again, with what was typed, for as long as the server refuses it. */
async function askForName(question, name, path, field) {
  for (let problem = ""; (name = prompt(`${problem}${question}`, name)?.trim()); ) {
    try {
      return await ask(path, { [field]: name });
    } catch (error) {
      problem = `${error.message}\n\n`;
    }
  }
}

/** Shows a new cell with its editor at once, so that no key is lost while the server adds it. */
function openNew(type, above) {
  const id = [...crypto.getRandomValues(new Uint8Array(6))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  const cell = blankCell(id, type, "pending");
  if (above) above.after(cell);
  else list.append(cell);
  edit(cell);
  return cell;
}

async function add(cell, options) {
  try {
    await ask(`${base}/cells`, { id: cell.dataset.id, type: cell.dataset.type, ...options });
  } catch (error) {
    markDeleted(cell);
    throw error;
  }
  await refresh();
  cell.classList.remove("pending");
}

async function move(cell, step) {
  if (step < 0 ? cell.previousElementSibling : cell.nextElementSibling) {
    await ask(`${pathOf(cell)}/move`, { index: indexOf(cell) + step });
    await refresh();
    cell.scrollIntoView({ block: "nearest" });
  }
}

// `seen` is the revision that the person had before them. With that in its key, the same request from a
// second press or a second tab is the same action.
const actions = {
  activate: (_, button) => activate(button),
  edit: (cell) => edit(cell),
  settle,
  up: (cell) => move(cell, -1),
  down: (cell) => move(cell, 1),
  stop: (cell) => ask(`${pathOf(cell)}/stop`, {}),
  stopAll: () => ask(`${base}/stop`, {}),
  restart: () => ask(`${base}/restart`, {}),
  rename: (cell) => askForName("File name of the cell", nameOf(cell), `${pathOf(cell)}/rename`, "filename"),
  renameNotebook: () => askForName("Title of the notebook", heading.textContent, `${base}/rename`, "title"),
  discard,
  insert: (cell) => add(cell, { index: indexOf(cell) }),

  async run(cell, _, seen) {
    if (!(await areSaved([cell], "run")) || cell.dataset.type !== "code") return;
    await ask(`${pathOf(cell)}/run`, limit(), `${seen}.${cell.dataset.version}`);
  },

  async runAll(_cell, _button, seen) {
    if (await areSaved([...editors.keys()], "run")) await ask(`${base}/run`, { ...limit(), past_errors: pastErrors.checked }, seen);
  },

  async follow(_, link) {
    if (link.pathname === `${base}/download`) return (await areSaved([...editors.keys()], "downloaded")) && link.cloneNode().click();
    for (const cell of [...editors.keys()]) await settle(cell);
    if (link.hasAttribute("download")) link.cloneNode().click();
    else location.assign(link.href);
  },

  async append(cell) {
    const isCode = cell.dataset.type === "code";
    await add(cell, { filename: (isCode && filename.value.trim()) || null });
    if (isCode) filename.value = "";
  },

  async remove(cell) {
    if (cell.matches(".deleted")) return discard(cell);
    if (sourceOf(cell).trim() && !confirm("Delete this cell?")) return;
    await discard(cell);
    (cell.nextElementSibling ?? cell.previousElementSibling)?.focus();
    await ask(`${pathOf(cell)}/delete`, {});
  },

  async keepMine(cell) {
    editors.get(cell).rebase();
    cell.focus();
    await settle(cell);
  },

  async addBack(cell) {
    const editor = editors.get(cell);
    await send(`${base}/history/${await editor.setAside()}/restore`, { method: "POST", headers: { "Runwright-Form": "1" } });
    await refresh();
    editor.close();
    cell.focus();
  },
};

// One at a time, so that cells run in the order in which they were asked for, and each as saved.
let queue = Promise.resolve();

function act(name, cell, button) {
  const seen = notebook.dataset.revision;
  queue = queue.then(async () => {
    try {
      if (name !== "settle") reportAbout(null, ""), tell("");
      await actions[name](cell, button, seen);
    } catch (error) {
      reportAbout(null, error.message);
    }
  });
  whileBusy([button], () => queue.then(refresh));
}

/** Opens the edits that another tab or an earlier visit has not saved. */
function resumeEdits() {
  for (const path of drafts.keys().filter((key) => key.startsWith(`${base}/cells/`))) {
    const [draft, id] = [drafts.get(path), path.split("/").at(-1)];
    const cell = byId(id) ?? list.appendChild(blankCell(id, draft.type, "deleted"));
    if (draft.filename) cell.dataset.filename = draft.filename;
    new Editor(cell, path).resume();
  }
  const [first] = editors.keys();
  if (first?.getBoundingClientRect().top > innerHeight - 100) reportAbout(first, "An edit is not saved.");
}

let lastClick = {};

/** A browser counts clicks half a second apart as a double click, but a person may mean to run twice. */
function isDoubleClick({ detail, timeStamp }, button) {
  const before = lastClick;
  lastClick = { button, action: button.dataset.do, timeStamp };
  return detail > 1 && (before.button !== button || before.action !== lastClick.action || timeStamp - before.timeStamp < DOUBLE_CLICK_MS);
}

function press(button) {
  const [name, cell] = [button.dataset.do, button.closest(".cell")];
  act(name, name === "append" || name === "insert" ? openNew((cell ?? button).dataset.type, cell) : cell, button);
}

function rememberOptions() {
  const key = `${base} options`;
  [timeout.value, pastErrors.checked] = drafts.get(key) ?? ["", false];
  notebook.querySelector(".options").addEventListener("input", () => drafts.keep(key, [timeout.value, pastErrors.checked]));
}

// What was typed is saved before a link leaves the page or downloads the notebook.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='/']");
  const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey);
  if (!link || !isPlain || ![...editors.values()].some((editor) => editor.isChanged)) return;
  event.preventDefault();
  act("follow", null, link);
});

filename.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  event.preventDefault(); // Or the key would go on to the new editor.
  control("append").click();
});

notebook.addEventListener("click", (event) => {
  const { target } = event;
  const button = target.closest("[data-do]");
  const source = target.closest(".source");
  const selection = getSelection();
  if (button) return isDoubleClick(event, button) || press(button);
  if (!source || !selection.isCollapsed) return;
  const before = new Range();
  before.selectNodeContents(source);
  if (source.contains(selection.anchorNode)) before.setEnd(selection.anchorNode, selection.anchorOffset);
  edit(target.closest(".cell"), before.toString().length);
});

list.addEventListener("dblclick", ({ target }) => target.closest(".view .prose") && edit(target.closest(".cell")));

list.addEventListener("focusout", ({ target }) => {
  const cell = target.closest(".cell");
  if (!target.matches("textarea")) return;
  if (document.activeElement !== target) return act("settle", cell);
  // The window has lost the focus. Save for an agent's window beside it, but not for another tab.
  setTimeout(() => document.hidden || act("settle", cell), TAB_SWITCH_MS);
});

list.addEventListener("keydown", (event) => {
  const cell = event.target.closest(".cell");
  const command = event.ctrlKey || event.metaKey;
  const step = { ArrowUp: "up", ArrowDown: "down" }[event.key];
  if (event.key === "Enter" && (event.shiftKey || command)) {
    act("run", cell);
    ((event.shiftKey && cell.nextElementSibling) || cell).focus();
  } else if (event.key === "s" && command) act("settle", cell);
  else if (event.key === "Escape") cell.focus();
  else if (event.target !== cell) return;
  else if (event.key === "Enter") edit(cell);
  else if (step && event.altKey) act(step, cell);
  else if (step) (step === "up" ? cell.previousElementSibling : cell.nextElementSibling)?.focus();
  else if (event.key === "Delete") act("remove", cell);
  else return;
  event.preventDefault();
});

highlightWhenSeen();
followOutputs();
rememberOptions();
notebook.inert = false;
resumeEdits();
