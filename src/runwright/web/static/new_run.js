// The form that starts a run. A field that the mode hides is neither checked nor sent.

import "./forms.js"; // It fills in the draft, which may have another mode.

const form = document.querySelector(".order");

function followMode() {
  const unused = form.elements.mode.value === "agent" ? ".picking" : ".planning";
  for (const field of form.querySelectorAll(".fields :is(input, select)")) field.disabled = Boolean(field.closest(unused));
}

form.addEventListener("change", followMode);
followMode();
