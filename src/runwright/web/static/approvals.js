// The count of calls that wait, on every page. Its requests also notice another user's sign-in.

import { ask } from "./live.js";

const EVERY_MS = 3000;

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

const live = document.querySelector("#live[data-waiting]");
if (live) new MutationObserver(() => show(live.dataset.waiting.split(" ").filter(Boolean).length)).observe(live, { attributeFilter: ["data-waiting"] });
