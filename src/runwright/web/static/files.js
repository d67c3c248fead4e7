// A notebook's files: uploads and deletes.

import { report, send } from "./live.js";

const status = document.getElementById("uploading");

async function thenReload(work) {
  try {
    await work();
    location.reload();
  } catch (error) {
    status.textContent = "";
    report(error.message);
  }
}

document.getElementById("upload").addEventListener("change", ({ target }) =>
  thenReload(async () => {
    for (const file of target.files) {
      // The server would cut such an upload off, and the browser would show no reason.
      if (file.size > Number(target.dataset.most)) throw new Error(`${file.name} is larger than --file-size-limit.`);
      status.textContent = `Uploading ${file.name}…`;
      await send(`${location.pathname}/${encodeURIComponent(file.name)}`, { method: "PUT", body: file });
    }
  }),
);

document.addEventListener("click", ({ target }) => {
  if (target.dataset.delete) thenReload(() => send(target.dataset.delete, { method: "DELETE" }));
});
