// The count of calls that wait, on every page.

import { ask } from "./live.js";

const EVERY_MS = 3000;
const SETTLING_MS = 600;

const badge = document.getElementById("waiting-count");
const title = document.title;

function show(count) {
  badge.textContent = count;
  badge.hidden = !count;
  document.title = count ? `(${count}) ${title}` : title;
}

/** Updates the count, also in a hidden tab's title. The page's own polling reports a lost server. */
async function refresh() {
  try {
    show((await (await ask("/approvals/count")).json()).waiting);
  } catch {
    // The last count stays.
  }
  setTimeout(refresh, EVERY_MS);
}

show(Number(badge.textContent));
setTimeout(refresh, EVERY_MS);

const list = document.querySelector("[data-approvals]");
if (list) {
  let timer;
  new MutationObserver(() => {
    show(Number(list.dataset.count));
    document.body.classList.add("settling");
    clearTimeout(timer);
    timer = setTimeout(() => document.body.classList.remove("settling"), SETTLING_MS);
  }).observe(list, { attributeFilter: ["data-approvals"] });
}
