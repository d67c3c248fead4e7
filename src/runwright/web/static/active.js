// Runs an output's own HTML, or draws its Plotly figure, in a frame that can reach nothing.

import { ask } from "./live.js";

const TALLEST = 1600;
let plotly;

export async function activate(button) {
  const box = button.closest(".active");
  const content = await (await ask(box.dataset.address)).json();
  if (content.figure || content.html.includes("Plotly.newPlot")) {
    content.library = plotly ??= await (await ask("/static/plotly/plotly.min.js")).text();
  }
  const frame = Object.assign(document.createElement("iframe"), { title: "Interactive output" });
  frame.setAttribute("sandbox", "allow-scripts");
  frame.src = "/frame";
  frame.addEventListener("load", () => frame.dataset.filled === undefined && fill(frame, content));
  box.dataset.touched = "";
  box.replaceChildren(frame);
  frame.focus({ preventScroll: true });
}

function fill(frame, content) {
  frame.dataset.filled = "";
  frame.contentWindow.postMessage(content, "*");
}

/** Call this when a cell is moved, which empties its frames. */
export function refillFrames(cell) {
  for (const frame of cell.querySelectorAll("iframe")) delete frame.dataset.filled;
}

addEventListener("message", ({ source, data: height }) => {
  const frame = [...document.querySelectorAll("iframe")].find(({ contentWindow }) => contentWindow === source);
  if (frame && Number.isFinite(height)) frame.style.height = `${Math.min(Math.max(height, 40), TALLEST)}px`;
});
