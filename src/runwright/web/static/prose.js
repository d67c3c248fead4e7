// The links and images of a notebook's text cells.

const list = document.getElementById("cells");
const lettersOf = (text) => text.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");

/** Fetches the images from the notebook's folder again, since its files have changed. */
export function reloadImages() {
  for (const image of list.querySelectorAll(".prose img[src*='?image']")) image.src = `${image.src.split("?")[0]}?image=${Date.now()}`;
}
document.addEventListener("uploaded", reloadImages);

// Headings have no ids, and editors differ in how they make them, so a link finds one by its letters.
list.addEventListener("click", (event) => {
  const link = event.target.closest(".prose a[href^='#']");
  if (!link) return;
  const id = new URLSearchParams(`id=${link.hash.slice(1)}`).get("id");
  if (document.getElementById(id) || document.getElementsByName(id).length) return;
  event.preventDefault();
  const wanted = lettersOf(id.replace("anchor-", ""));
  const heading = [...list.querySelectorAll(".prose :is(h1, h2, h3, h4, h5, h6)")].find((each) => lettersOf(each.textContent) === wanted);
  if (heading) heading.closest(".cell").focus({ preventScroll: true }), heading.scrollIntoView();
  else if (wanted === "" || wanted === "top") scrollTo(0, 0);
});
