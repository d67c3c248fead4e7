// A notebook: follows what any process changes, and sends what the person does.

import { activate, refillFrames } from "./active.js";
import { drafts } from "./drafts.js";
import { Editor, editors, nameOf, sourceOf } from "./editor.js";
import { ask, keepFresh, morph, parse, report, whileBusy } from "./live.js";
import "./uploads.js";

const notebook = document.getElementById("notebook");
const list = document.getElementById("cells");
const heading = notebook.querySelector("h1");
const base = notebook.dataset.path;
const [timeout, pastErrors, filename] = ["timeout", "past-errors", "filename"].map((id) => document.getElementById(id));
const POLL_MS = 400;
const NOT_RUN = "Nothing was run, since an edit could not be saved. Your text is kept: run it when the server is back.";

const pathOf = (cell) => `${base}/cells/${cell.dataset.id}`;
const byId = (id) => document.getElementById(`cell-${id}`);
const indexOf = (cell) => [...list.children].filter((each) => each === cell || !each.matches(".deleted")).indexOf(cell);
const limit = () => ({ timeout: timeout.valueAsNumber || null });
const control = (name) => notebook.querySelector(`[data-do=${name}]`);

const highlighter = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach(({ target }) => highlight(target)),
  { rootMargin: "600px" },
);

async function highlight(cell) {
  highlighter.unobserve(cell);
  const response = await ask(`${pathOf(cell)}/source`).catch(() => null);
  const fresh = response && parse(await response.text()).firstElementChild;
  if (fresh?.textContent === sourceOf(cell)) morph(cell.querySelector(".source"), fresh);
}

function highlightWhenSeen() {
  for (const source of list.querySelectorAll("[data-plain]")) highlighter.observe(source.closest(".cell"));
}

function update(fresh) {
  const cell = byId(fresh.dataset.id);
  if (!cell) return list.append(fresh);
  cell.dataset.version = fresh.dataset.version;
  for (const part of [".bar", ".view", ".output"]) morph(cell.querySelector(part), fresh.querySelector(part));
  editors.get(cell)?.follow();
}

/** The output of a cell that was seen running stays scrolled to its end. */
function followOutputs() {
  for (const state of list.querySelectorAll("[data-state=running]")) state.closest(".cell").classList.add("followed");
}

function arrange(order) {
  const ids = new Set(order);
  for (const cell of [...list.children].filter((each) => !ids.has(each.dataset.id))) {
    cell.classList.replace("conflict", "editing");
    cell.classList.add("deleted");
    if (!editors.has(cell)) cell.remove();
    else if (!editors.get(cell).isChanged) editors.get(cell).close();
  }
  const focused = document.activeElement;
  let place = list.firstElementChild;
  for (const cell of order.map(byId).filter(Boolean)) {
    while (place?.matches(".deleted")) place = place.nextElementSibling;
    if (cell === place) place = place.nextElementSibling;
    else refillFrames(list.insertBefore(cell, place));
  }
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

const refresh = keepFresh(async () => {
  const changes = await (await ask(`${base}/changes?since=${notebook.dataset.revision}`)).json();
  [...parse(changes.html).children].forEach(update);
  if (changes.order) arrange(changes.order);
  if (changes.html) highlightWhenSeen(), followOutputs();
  morph(document.getElementById("kernel"), parse(changes.kernel).firstElementChild);
  for (const cell of list.querySelectorAll(".asking, .followed")) cell.classList.toggle("asking", changes.asking.includes(cell.dataset.id));
  control("runAll").disabled = changes.is_busy;
  control("stopAll").hidden = !changes.is_busy;
  if (heading.textContent !== changes.title) heading.textContent = changes.title;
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
  await refresh();
  if (isSaved && !editor.isChanged && document.activeElement !== editor.area) editor.close();
  return isSaved;
}

/** Saves those cells before a run. If one is in conflict, the person is taken to it. */
async function areSaved(cells) {
  for (const cell of cells) {
    if (await settle(cell)) continue;
    if (editors.get(cell)?.wasCutOff) throw new Error(NOT_RUN);
    edit(cell);
    return false;
  }
  return true;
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

async function add(cell) {
  const { id } = await (await ask(`${base}/cells`, cell)).json();
  await refresh();
  return byId(id);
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
  discard: (cell) => editors.get(cell).close(),
  insert: async (cell) => edit(await add({ type: cell.dataset.type, index: indexOf(cell) + 1 })),

  async run(cell, _, seen) {
    if (!(await areSaved([cell])) || cell.dataset.type !== "code") return;
    await ask(`${pathOf(cell)}/run`, limit(), `${seen}.${cell.dataset.version}`);
  },

  async runAll(_cell, _button, seen) {
    if (await areSaved([...editors.keys()])) await ask(`${base}/run`, { ...limit(), past_errors: pastErrors.checked }, seen);
  },

  async follow(_, link) {
    for (const cell of [...editors.keys()]) await settle(cell);
    if (link.hasAttribute("download")) link.cloneNode().click();
    else location.assign(link.href);
  },

  async append(_, { dataset: { type } }) {
    edit(await add({ type, filename: (type === "code" && filename.value.trim()) || null }));
    if (type === "code") filename.value = "";
  },

  async remove(cell) {
    if (sourceOf(cell).trim() && !confirm("Delete this cell?")) return;
    await ask(`${pathOf(cell)}/delete`, {});
    editors.get(cell)?.close();
    (cell.nextElementSibling ?? cell.previousElementSibling)?.focus();
  },

  async keepMine(cell) {
    editors.get(cell).rebase();
    cell.focus();
    await settle(cell);
  },

  async addBack(cell) {
    const editor = editors.get(cell);
    const added = await add({ type: cell.dataset.type, filename: nameOf(cell), content: editor.area.value, index: indexOf(cell) });
    editor.close();
    added.focus();
  },
};

// One at a time, so that cells run in the order in which they were asked for, and each as saved.
let queue = Promise.resolve();

function act(name, cell, button) {
  const seen = notebook.dataset.revision;
  queue = queue.then(async () => {
    try {
      if (name !== "settle") report("");
      await actions[name](cell, button, seen);
    } catch (error) {
      report(error.message);
    }
  });
  whileBusy([button], () => queue.then(refresh));
}

/** Opens the edits that an earlier visit left unsaved, and saves those with no conflict. */
function resumeEdits() {
  for (const path of drafts.keys().filter((key) => key.startsWith(`${base}/cells/`))) {
    const [draft, id] = [drafts.get(path), path.split("/").at(-1)];
    let cell = byId(id);
    if (!cell) {
      cell = list.appendChild(document.getElementById("deleted").content.firstElementChild.cloneNode(true));
      Object.assign(cell.dataset, { id, type: draft.type }, draft.filename && { filename: draft.filename });
    }
    new Editor(cell, path).resume(draft);
    act("settle", cell);
  }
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

filename.addEventListener("keydown", ({ key, isComposing }) => key === "Enter" && !isComposing && control("append").click());

notebook.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-do]");
  const source = target.closest(".source");
  const selection = getSelection();
  if (button) return act(button.dataset.do, target.closest(".cell"), button);
  if (!source || !selection.isCollapsed) return;
  const before = new Range();
  before.selectNodeContents(source);
  if (source.contains(selection.anchorNode)) before.setEnd(selection.anchorNode, selection.anchorOffset);
  edit(target.closest(".cell"), before.toString().length);
});

list.addEventListener("dblclick", ({ target }) => target.closest(".view .prose") && edit(target.closest(".cell")));

// An editor that closes moves the page, which would make a click that is under way miss its button.
let pointerUp = Promise.resolve();
addEventListener("mousedown", () => {
  pointerUp = new Promise((resolve) => addEventListener("mouseup", resolve, { once: true }));
});
list.addEventListener("focusout", ({ target }) => {
  const cell = target.closest(".cell");
  if (target.matches("textarea")) pointerUp.then(() => act("settle", cell));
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
