// What every page does.

import { restoreDrafts } from "./forms.js";
import { fetchPage, keepFresh, morph, rearrange } from "./live.js";

const live = document.getElementById("live");

async function patchLive() {
  const fresh = (await fetchPage()).getElementById("live");
  await rearrange(() => {
    // A form that is being sent keeps its place, until its refusal or the next page is there.
    if (document.querySelector("form[aria-busy]")) return;
    morph(live, fresh);
    restoreDrafts();
  });
  return Number(live.dataset.every);
}

export const refreshLive = live?.dataset.every && keepFresh(patchLive, Number(live.dataset.every));

/** The second click of a double click may land on whatever has taken the first button's place. */
function guardClick(event) {
  const button = event.target.closest("button");
  const question = event.target.closest("[data-confirm]")?.dataset.confirm;
  if ((button && ((event.detail > 1 && !("repeats" in button.dataset)) || button.ariaBusy)) || (question && !confirm(question))) {
    event.preventDefault();
    event.stopPropagation();
  }
}
document.addEventListener("click", guardClick, { capture: true });

document.addEventListener("click", ({ target }) => {
  const menu = document.querySelector(".menu[open]");
  if (menu && !menu.contains(target)) menu.open = false;
  const node = target.closest("a.node");
  if (node) document.getElementById(node.hash.slice(1)).open = true;
});

document.addEventListener("keydown", ({ key, target }) => {
  if (key === "Escape") target.closest(".menu[open]")?.querySelector("summary").click();
});

// The server would cut such an upload off, and the browser would show no reason.
document.querySelector("[data-limit]")?.addEventListener("change", ({ target }) => {
  const limit = Number(target.dataset.limit);
  const message = `This file is larger than ${(limit / 2 ** 20).toFixed(1)} MiB. Start the server with a higher --body-limit.`;
  target.setCustomValidity(target.files[0]?.size > limit ? message : "");
  target.reportValidity();
});
