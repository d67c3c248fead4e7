// One cell's text while a person edits it. It is theirs until it is saved or discarded.

import { ask } from "./live.js";

const template = document.getElementById("editor");
// After one of these, the edit is saved again as soon as the server answers.
const PASSING_TROUBLE = [0, 401, 429, 502, 504];
const INDENT = "    ";

export const editors = new Map();

export const sourceOf = (cell) => cell.querySelector(".source").textContent;

export class Editor {
  constructor(cell, path) {
    this.cell = cell;
    this.path = path;
    this.element = template.content.firstElementChild.cloneNode(true);
    this.area = this.element.querySelector("textarea");
    this.area.addEventListener("input", () => this.fit());
    this.area.addEventListener("keydown", (event) => this.indent(event));
    cell.querySelector(".view").after(this.element);
    cell.classList.add("editing");
    editors.set(cell, this);
    this.area.value = sourceOf(cell);
    this.rebase();
    this.fit();
  }

  get isChanged() {
    return this.area.value !== this.saved;
  }

  /** From now on, the edit counts as made on the version that the page has. */
  rebase() {
    this.version = Number(this.cell.dataset.version);
    this.saved = sourceOf(this.cell);
    this.cell.classList.remove("conflict");
  }

  /** Call this when the page has got the cell anew. */
  follow() {
    if (Number(this.cell.dataset.version) <= this.version) return;
    const theirs = sourceOf(this.cell);
    if (theirs === this.sending || theirs === this.area.value) return this.rebase();
    if (this.isChanged) return this.cell.classList.add("conflict");
    this.area.value = theirs;
    this.rebase();
    this.fit();
  }

  /** Whether the server has the text now. */
  async save() {
    this.wasCutOff = false;
    if (this.cell.matches(".conflict, .deleted")) return false;
    if (!this.isChanged) return true;
    const content = (this.sending = this.area.value);
    try {
      const response = await ask(`${this.path}/edit`, { content, version: this.version });
      this.version = (await response.json()).version;
      this.saved = content;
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

  close() {
    if (this.element.contains(document.activeElement)) this.cell.focus();
    editors.delete(this.cell);
    this.element.remove();
    this.cell.classList.remove("editing", "conflict");
    if (this.cell.matches(".deleted")) this.cell.remove();
  }

  fit() {
    // Without the floor, the page would jump while the area is measured.
    this.element.style.minHeight = `${this.element.offsetHeight}px`;
    this.area.style.height = "0";
    this.area.style.height = `${this.area.scrollHeight}px`;
    this.element.style.minHeight = "";
  }

  /** Tab indents at the start of a line of code, and elsewhere moves on. Enter keeps the indent. */
  indent(event) {
    const isPlain = !(event.shiftKey || event.ctrlKey || event.metaKey || event.altKey || event.isComposing);
    if (!isPlain || this.cell.dataset.type !== "code") return;
    const before = this.area.value.slice(0, this.area.selectionStart);
    const line = before.slice(before.lastIndexOf("\n") + 1);
    const margin = line.match(/^[ \t]*/)[0];
    const isInMargin = margin === line && this.area.selectionStart === this.area.selectionEnd;
    const text = { Enter: `\n${margin}`, Tab: isInMargin && INDENT }[event.key];
    if (!text) return;
    event.preventDefault();
    document.execCommand("insertText", false, text); // The one way that keeps undo.
  }
}

addEventListener("resize", () => editors.forEach((editor) => editor.fit()));

addEventListener("beforeunload", (event) => {
  if ([...editors.values()].some((editor) => editor.isChanged)) event.preventDefault();
});
