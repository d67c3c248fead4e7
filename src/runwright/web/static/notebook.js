// A notebook: follows what any process changes, and sends what the person does.

import { Editor, editors, sourceOf } from "./editor.js";
import { ask, keepFresh, morph, parse, report } from "./live.js";

const notebook = document.getElementById("notebook");
const list = document.getElementById("cells");
const heading = notebook.querySelector("h1");
const base = notebook.dataset.path;
const POLL_MS = 400;

const pathOf = (cell) => `${base}/cells/${cell.dataset.id}`;
const byId = (id) => document.getElementById(`cell-${id}`);
const indexOf = (cell) => [...list.children].filter((each) => each === cell || !each.matches(".deleted")).indexOf(cell);
const limit = () => ({ timeout: document.getElementById("timeout").valueAsNumber || null });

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
    else list.insertBefore(cell, place);
  }
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

const refresh = keepFresh(async () => {
  const changes = await (await ask(`${base}/changes?since=${notebook.dataset.revision}`)).json();
  [...parse(changes.html).children].forEach(update);
  if (changes.order) arrange(changes.order);
  if (changes.html) highlightWhenSeen();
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

/** Saves the cell, and shows it as it is read unless the person is still in it. */
async function settle(cell) {
  const editor = editors.get(cell);
  if (!editor) return true;
  const isSaved = await editor.save();
  await refresh();
  if (isSaved && !editor.isChanged && document.activeElement !== editor.area) editor.close();
  return isSaved;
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

const actions = {
  edit: (cell) => edit(cell),
  settle,
  up: (cell) => move(cell, -1),
  down: (cell) => move(cell, 1),
  stop: (cell) => ask(`${pathOf(cell)}/stop`, {}),
  restart: () => ask(`${base}/restart`, {}),
  discard: (cell) => editors.get(cell).close(),
  insert: async (cell) => edit(await add({ type: cell.dataset.type, index: indexOf(cell) + 1 })),

  async run(cell) {
    if (!(await settle(cell))) return edit(cell);
    if (cell.dataset.type === "code") await ask(`${pathOf(cell)}/run`, limit());
  },

  async runAll() {
    for (const cell of [...editors.keys()]) if (!(await settle(cell))) return edit(cell);
    await ask(`${base}/run`, limit());
  },

  async append(_, { dataset: { type } }) {
    const field = document.getElementById("filename");
    edit(await add({ type, filename: (type === "code" && field.value.trim()) || null }));
    field.value = "";
  },

  async rename(cell) {
    const filename = prompt("File name of the cell", cell.querySelector(".name").textContent)?.trim();
    if (!filename || !(await settle(cell))) return;
    await ask(`${pathOf(cell)}/edit`, { content: sourceOf(cell), version: Number(cell.dataset.version), filename });
  },

  async renameNotebook() {
    const title = prompt("Title of the notebook", heading.textContent);
    if (title) await ask(`${base}/rename`, { title });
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
    const filename = cell.querySelector(".name")?.textContent;
    const added = await add({ type: cell.dataset.type, filename, content: editor.area.value, index: indexOf(cell) });
    editor.close();
    added.focus();
  },
};

// One at a time, so that cells run in the order in which they were asked for, and each as saved.
let queue = Promise.resolve();

function act(name, cell, button) {
  queue = queue.then(async () => {
    try {
      if (name !== "settle") report("");
      await actions[name](cell, button);
    } catch (error) {
      report(error.message);
    }
    refresh();
  });
}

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
notebook.inert = false;
