// The count of calls that wait, on every page. Its requests also notice another user's sign-in.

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

// The live part of a page may gain or lose an approval, which moves the buttons of the others.
const live = document.getElementById("live");
const shownIds = () => [...live.querySelectorAll("[data-approval]")].map(({ dataset }) => dataset.approval).join();
if (live) {
  let [timer, ids] = [0, shownIds()];
  new MutationObserver(() => {
    if ("waiting" in live.dataset) show(live.dataset.waiting.split(" ").filter(Boolean).length);
    if (ids === (ids = shownIds())) return;
    document.body.classList.add("settling");
    clearTimeout(timer);
    timer = setTimeout(() => document.body.classList.remove("settling"), SETTLING_MS);
  }).observe(live, { childList: true, subtree: true, attributeFilter: ["data-waiting"] });
}
