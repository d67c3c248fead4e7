// Edits one cell's text. Updates from the server never replace an unsaved edit.

import { drafts } from "./drafts.js";
import { ask } from "./live.js";

const template = document.getElementById("editor");
// After one of these, the edit is saved again as soon as the server answers.
const PASSING_TROUBLE = [0, 401, 429, 502, 504];
const INDENT = "    ";

// Only execCommand inserts text without breaking undo.
const type = (text) => document.execCommand("insertText", false, text);

export const editors = new Map();

export const sourceOf = (cell) => cell.querySelector(".source").textContent;
export const nameOf = (cell) => cell.querySelector(".name")?.textContent ?? cell.dataset.filename;

export class Editor {
  constructor(cell, path) {
    this.cell = cell;
    this.path = path;
    this.element = template.content.firstElementChild.cloneNode(true);
    this.area = this.element.querySelector("textarea");
    this.area.addEventListener("input", () => (cell.classList.remove("resumed"), this.fit(), this.keep()));
    this.area.addEventListener("keydown", (event) => this.indent(event));
    cell.querySelector(".view").after(this.element);
    cell.classList.add("editing");
    editors.set(cell, this);
    this.area.value = sourceOf(cell);
    this.rebase();
    this.fit();
  }

  /** Shows an edit that another tab or an earlier visit left unsaved. The person decides on it. */
  resume() {
    const draft = drafts.get(this.path);
    if (!draft) return this.close();
    this.area.value = draft.text;
    Object.assign(this, { version: draft.version, saved: draft.saved });
    this.cell.classList.remove("conflict");
    this.cell.classList.add("resumed");
    this.follow();
    this.fit();
    if (!this.isChanged) this.close();
  }

  /** Keeps the text in the browser until the server has it. */
  keep() {
    const { version, saved, cell } = this;
    const draft = { text: this.area.value, version, saved, type: cell.dataset.type, filename: nameOf(cell) };
    if (this.isChanged) drafts.keep(this.path, draft);
    else drafts.drop(this.path);
  }

  get isChanged() {
    return this.area.value !== this.saved;
  }

  /** From now on, the edit counts as made on the version that the page has. */
  rebase() {
    this.version = Number(this.cell.dataset.version);
    this.saved = sourceOf(this.cell);
    this.cell.classList.remove("conflict", "resumed");
  }

  /** Call this when the page has got the cell anew. One that `isBack` may have any version. */
  follow(isBack) {
    if (!isBack && Number(this.cell.dataset.version) <= this.version) return;
    const theirs = sourceOf(this.cell);
    if (theirs === this.sending || theirs === this.area.value) return this.rebase();
    if (this.isChanged) return this.cell.classList.add("conflict");
    this.area.value = theirs;
    this.rebase();
    this.fit();
  }

  /** Saves the edit, and returns whether the server now has it. */
  async save() {
    this.wasCutOff = false;
    if (this.cell.matches(".conflict, .deleted, .resumed")) return false;
    if (!this.isChanged) return true;
    const content = (this.sending = this.area.value);
    try {
      const response = await ask(`${this.path}/edit`, { content, version: this.version });
      this.version = (await response.json()).version;
      this.saved = content;
      this.keep();
      return true;
    } catch (error) {
      // The next update brings the newer version, or the news that the cell is gone.
      if (error.status === 409 || error.status === 404) return false;
      this.wasCutOff = PASSING_TROUBLE.includes(error.status);
      if (this.wasCutOff) return false;
      throw error;
    } finally {
      this.sending = undefined;
    }
  }

  /** Puts the edit into the notebook's history, and gives its entry's number. */
  async setAside() {
    const edit = { content: this.area.value, type: this.cell.dataset.type, filename: nameOf(this.cell) };
    return (await (await ask(`${this.path}/set-aside`, edit)).json()).entry;
  }

  close() {
    if (this.element.contains(document.activeElement)) this.cell.focus();
    editors.delete(this.cell);
    drafts.drop(this.path);
    this.element.remove();
    this.cell.classList.remove("editing", "conflict", "resumed");
    if (this.cell.matches(".deleted")) this.cell.remove();
  }

  fit() {
    // Without a minimum height, the page would jump while the area is measured.
    this.element.style.minHeight = `${this.element.offsetHeight}px`;
    this.area.style.height = "0";
    this.area.style.height = `${this.area.scrollHeight}px`;
    this.element.style.minHeight = "";
  }

  /** Tab indents selected lines or at a line's start, and elsewhere moves on. Enter keeps the indent. */
  indent(event) {
    const { area } = this;
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || this.cell.dataset.type !== "code") return;
    const before = area.value.slice(0, area.selectionStart);
    const start = before.lastIndexOf("\n") + 1;
    const margin = before.slice(start).match(/^[ \t]*/)[0];
    if (event.key === "Tab" && area.selectionStart < area.selectionEnd) this.shiftLines(start, event.shiftKey);
    else if (event.shiftKey) return;
    else if (event.key === "Enter") type(`\n${margin}`);
    else if (event.key === "Tab" && margin === before.slice(start)) type(INDENT);
    else return;
    event.preventDefault();
  }

  shiftLines(start, isBack) {
    const { area } = this;
    const lines = area.value.slice(start, area.selectionEnd);
    const shifted = isBack ? lines.replace(/^( {1,4}|\t)/gm, "") : lines.replace(/^(?=.)/gm, INDENT);
    area.selectionStart = start;
    type(shifted);
    area.setSelectionRange(start, start + shifted.length);
  }
}

addEventListener("resize", () => editors.forEach((editor) => editor.fit()));

// Another tab has typed on, or has saved.
addEventListener("storage", () => editors.forEach((editor) => editor.cell.matches(".resumed") && editor.resume()));

addEventListener("beforeunload", (event) => {
  if ([...editors.values()].some((editor) => editor.isChanged && drafts.get(editor.path)?.text !== editor.area.value)) event.preventDefault();
});
