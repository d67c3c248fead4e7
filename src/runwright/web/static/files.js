// The list of a notebook's files.

import { report, send, whileBusy } from "./live.js";
import { refreshLive } from "./page.js";
import { upload } from "./uploads.js";

document.addEventListener("uploaded", refreshLive);

document.getElementById("upload").addEventListener("change", ({ target }) => {
  upload([...target.files]);
  target.value = "";
});

document.addEventListener("click", ({ target }) => {
  if (!target.dataset.delete) return;
  const removing = send(target.dataset.delete, { method: "DELETE" }).catch((error) => report(error.message));
  whileBusy([target], () => removing.then(refreshLive));
});
