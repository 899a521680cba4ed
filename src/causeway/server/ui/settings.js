// The settings: checked as they are typed, and kept over a reload.

import { Failure } from "./api.js";
import { $, element } from "./dom.js";
import { recall, remember } from "./storage.js";
import { settle } from "./tasks.js";

const form = $("#settings");
const fields = [...form.elements];
const saved = recall("settings", {});
const limits = { samples: 64 };

const number = (text, fits) => (fits(Number(text)) ? Number(text) : undefined);
const whole = (text, least, most) => number(text, (n) => Number.isInteger(n) && n >= least && n <= most);

function seed(text) {
  if (!/^\d+$/.test(text) || BigInt(text) >= 2n ** 64n) return undefined;
  return Number.isSafeInteger(Number(text)) ? Number(text) : text; // as a number it would be rounded
}

function schema(text) {
  try {
    const value = JSON.parse(text);
    return value?.constructor === Object ? value : undefined;
  } catch {
    return undefined;
  }
}

// The browser's message says where the mistake is.
function schemaMustBe(text) {
  try {
    JSON.parse(text);
    return "a JSON object";
  } catch ({ message }) {
    return `JSON, but: ${message.replace(/^JSON.parse: /, "")}`;
  }
}

// Each has a reader, which gives undefined for a wrong text, and what it must be.
const rules = {
  temperature: [(text) => number(text, (n) => n >= 0 && n <= 100), () => "a number from 0 to 100"],
  top_p: [(text) => number(text, (n) => n > 0 && n <= 1), () => "above 0 and at most 1"],
  max_tokens: [(text) => whole(text, 1, 2 ** 31), () => "a whole number, 1 or more"],
  samples: [(text) => whole(text, 1, limits.samples), () => `a whole number from 1 to ${limits.samples}`],
  seed: [seed, () => `a whole number from 0 to ${2n ** 64n - 1n}`],
  schema: [schema, schemaMustBe],
};

function check(field) {
  const [read, wanted] = rules[field.name] ?? [(text) => text];
  const text = field.value.trim();
  const value = text ? read(text) : null;
  const problem = value === undefined ? `${field.labels[0].firstChild.data.trim()} must be ${wanted(text)}.` : "";
  field.ariaInvalid = Boolean(problem);
  field.labels[0].nextElementSibling.textContent = problem;
  return { value, problem };
}

// Those of `names` that are filled in. Throws a Failure for the first that is wrong.
export function settings(...names) {
  const found = {};
  for (const name of names) {
    const { value, problem } = check(form.elements[name]);
    if (problem) throw new Failure(problem, name);
    if (value !== null) found[name] = value;
  }
  return found;
}

export const sampling = () => settings("temperature", "top_p", "max_tokens", "seed");

// The first model is the base, which is chosen by naming no adapter.
export function adapter() {
  const picker = form.elements.model;
  return picker.selectedIndex > 0 ? { adapter_id: picker.value } : {};
}

export function offer(models, mostSamples) {
  limits.samples = Math.min(mostSamples, 256);
  for (const [name, first] of [["model", []], ["rival", [new Option("nothing", "")]]]) {
    const picker = form.elements[name];
    picker.replaceChildren(...first, ...models.map((model) => new Option(model)));
    if (models.includes(saved[name])) picker.value = saved[name];
    picker.labels[0].hidden = models.length < 2;
  }
}

for (const field of fields) {
  const hint = element("small", { id: `${field.name}-problem`, className: "problem" });
  field.labels[0].after(hint);
  field.setAttribute("aria-describedby", hint.id);
  field.value = saved[field.name] ?? field.value;
  check(field);
}
form.onsubmit = (event) => event.preventDefault();
form.oninput = ({ target }) => {
  if (!check(target).problem) settle(target.name);
  remember("settings", Object.assign(saved, { [target.name]: target.value }));
};
