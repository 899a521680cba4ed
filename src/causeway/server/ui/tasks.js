// A form whose work can be stopped, and how a failure is shown.

import { $, button, element, note, submitOnEnter } from "./dom.js";

export function failure({ message, field }, retry) {
  const input = field && (field === "key" ? $("#key") : $("#settings").elements[field]);
  const fix = input && button(field === "key" ? "Enter the key" : "Go to the setting", () => input.focus());
  return element("div", { className: "failure", role: "alert" }, element("p", {}, message), fix, button("Try again", retry));
}

// Runs `work(signal)` with the form's buttons in step. The form does one thing at a time.
export async function busy(form, work) {
  const [go, stop] = [form.querySelector("button"), form.querySelector(".stop")];
  if (go.disabled) return;
  const abort = new AbortController();
  stop.onclick = () => abort.abort();
  [go.disabled, stop.disabled] = [true, false];
  try {
    await work(abort.signal);
  } finally {
    [go.disabled, stop.disabled] = [false, true];
  }
}

export function onSubmit(form, submit) {
  submitOnEnter(form.elements.text);
  form.onsubmit = (event) => {
    event.preventDefault();
    submit(form.elements.text.value);
  };
}

// For a view with one result, which `work(text, signal)` puts in `place`. An earlier one never stays.
export function showResults(form, place, work) {
  onSubmit(form, (text) =>
    busy(form, async (signal) => {
      place.replaceChildren(note("Working…"));
      try {
        await work(text, signal);
      } catch (error) {
        place.replaceChildren(signal.aborted ? note("Stopped.") : failure(error, () => form.requestSubmit()));
      }
    }),
  );
}
