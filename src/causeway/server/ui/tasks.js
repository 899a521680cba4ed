// A form whose work can be stopped, and how a failure is shown.

import { $, button, element, note, submitOnEnter } from "./dom.js";
import { recall, remember } from "./storage.js";

// The causes that hold now: "key", "server", or the name of a setting.
const causes = new Set();
export const isShown = (cause) => Boolean($(`[role=alert][data-cause=${cause}]`));

// A cause that has passed, or that is about to be shown elsewhere, leaves only its "Try again".
export function settle(cause) {
  causes.delete(cause);
  for (const view of document.querySelectorAll(`[role=alert][data-cause=${cause}]`)) {
    if (view.closest("#connection")) view.remove();
    else view.replaceWith(failure({ field: cause }, view.retry));
  }
}

export function arisen({ message, field }) {
  if (field) {
    settle(field);
    causes.add(field);
  }
  return { message, field };
}

export function failure({ message, field }, retry) {
  const again = button("Try again", retry);
  if (field && (!causes.has(field) || isShown(field))) return element("div", { className: "settled" }, note("This got no answer."), again);
  const input = field && (field === "key" ? $("#key") : $("#settings").elements[field]);
  const fix = input && button(field === "key" ? "Enter the key" : "Go to the setting", () => input.focus());
  const view = element("div", { className: "failure", role: "alert", retry }, element("p", {}, message), fix, again);
  if (field) view.dataset.cause = field;
  return view;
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

// What is typed into the form outlasts a reload.
export function onSubmit(form, submit) {
  const field = form.elements.text;
  field.value = recall(form.id, field.value, "sessionStorage");
  form.oninput = () => remember(form.id, field.value, "sessionStorage");
  form.onreset = () => remember(form.id, "", "sessionStorage");
  submitOnEnter(field);
  form.onsubmit = (event) => {
    event.preventDefault();
    submit(field.value);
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
        place.replaceChildren(signal.aborted ? note("Stopped.") : failure(arisen(error), () => form.requestSubmit()));
      }
    }),
  );
}
