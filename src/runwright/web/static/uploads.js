// Puts files into a notebook's folder: those that are chosen, and those dropped on the page.

import { ask, report, send, tell } from "./live.js";

const { path, most } = document.getElementById("uploading").dataset;
const toFiles = location.pathname === path ? null : { href: path, textContent: "Files" };
let queue = Promise.resolve();
let uploading = 0;

async function put(files) {
  const present = new Set((await (await ask(path)).json()).files.map((file) => file.path));
  const added = [];
  for (const file of files) {
    // The server would cut such an upload off, and the browser would show no reason.
    if (file.size > Number(most)) throw new Error(`${file.name} is too large. The server's --file-size-limit sets how large a file may be.`);
    if (present.has(file.name) && !confirm(`Replace ${file.name}?`)) continue;
    tell(`Uploading ${file.name}…`);
    await send(`${path}/${encodeURIComponent(file.name)}`, { method: "PUT", body: file });
    added.push(file.name);
  }
  return added;
}

/** One batch at a time. The document gets an `uploaded` event after each. */
export function upload(files) {
  uploading++;
  queue = queue.then(async () => {
    try {
      report("");
      const added = await put(files);
      tell(added.length ? `Added ${added.join(", ")}. Cells can open ${added.length > 1 ? "them" : "it"} by that name.` : "", toFiles);
    } catch (error) {
      tell("");
      report(error.message);
    }
    uploading--;
    document.dispatchEvent(new Event("uploaded"));
  });
}

const hasFiles = (event) => event.dataTransfer.types.includes("Files");
const showTarget = (isShown) => document.body.classList.toggle("dropping", isShown);

addEventListener("dragover", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  showTarget(true);
});
addEventListener("dragleave", () => showTarget(false));
addEventListener("drop", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  showTarget(false);
  const { items, files } = event.dataTransfer;
  if ([...items].some((item) => item.webkitGetAsEntry()?.isDirectory)) report("Drop files, not a folder. Or zip it, and unpack it in a cell.");
  else upload([...files]);
});
addEventListener("beforeunload", (event) => uploading && event.preventDefault());
