// Each token of a text, coloured by its surprise, with its alternatives beside it.

import { json } from "./api.js";
import { showCode } from "./code.js";
import { $, bars, element, note, percent } from "./dom.js";
import { adapter } from "./settings.js";
import { showResults } from "./tasks.js";

const place = $("#scored");
const card = element("div", { id: "alternatives", role: "tooltip", hidden: true });
let pinned = null;

const chance = (token) => Math.exp(token.logprob);
// A token that is only part of a character has bytes, and no text of its own.
const name = (token) => (token.bytes ? "part of a character" : JSON.stringify(token.text));

// A character of several tokens has their joint chance, and the alternatives of the first.
function describe({ tokens, textContent: text }) {
  const [first] = tokens;
  const joint = percent(tokens.reduce((product, token) => product * chance(token), 1));
  const whole = JSON.stringify(tokens.length > 1 || first.bytes ? text : first.text);
  const summary = tokens.length > 1 ? `${whole} is ${tokens.length} tokens, which together had ${joint}.` : `${whole} had ${joint}, and ranked ${first.rank}.`;
  const label = (one) => (one.bytes && one.id === first.id ? `the start of ${whole}` : name(one));
  return [element("p", {}, summary), bars(first.top_tokens.map((one) => [label(one), chance(one), percent(chance(one))]))];
}

function show(span) {
  card.hidden = !span;
  if (!span) return;
  card.replaceChildren(...describe(span));
  const [box] = span.getClientRects();
  const around = place.getBoundingClientRect();
  const isAbove = box.bottom + 6 + card.offsetHeight > innerHeight && box.top > card.offsetHeight;
  card.style.top = `${(isAbove ? box.top - 6 - card.offsetHeight : box.bottom + 6) - around.top}px`;
  card.style.left = `${Math.max(0, Math.min(box.left - around.left, around.width - card.offsetWidth))}px`;
}

function pin(span) {
  if (pinned) pinned.ariaPressed = false;
  pinned = span === pinned ? null : span;
  if (pinned) pinned.ariaPressed = true;
  show(pinned);
}

function tokenView({ text, tokens }) {
  const scored = tokens.filter((token) => token.logprob !== null);
  if (!scored.length) return text;
  const span = element("span", { tokens: scored, tabIndex: 0, role: "button", ariaPressed: false }, text);
  span.classList.toggle("break", /^[\r\n]/.test(text));
  const surprise = -scored.reduce((sum, token) => sum + token.logprob, 0);
  span.style.setProperty("--surprise", Math.min(0.75, surprise / 14));
  span.onfocus = span.onmouseenter = () => pinned || show(span);
  span.onblur = span.onmouseleave = () => show(pinned);
  span.onclick = () => pin(span);
  span.onkeydown = (event) => {
    if (!["Enter", " ", "Escape"].includes(event.key)) return;
    event.preventDefault();
    pin(event.key === "Escape" ? pinned : span);
  };
  return span;
}

// Tokens that share a character are shown as one piece. Offsets count code points.
function pieces(text, tokens) {
  const characters = [...text];
  const found = [];
  let end = 0;
  for (const token of tokens.filter((token) => token.end > token.start)) {
    if (token.start >= end) found.push({ text: "", tokens: [] });
    found.at(-1).text += characters.slice(end, token.end).join("");
    found.at(-1).tokens.push(token);
    end = Math.max(end, token.end);
  }
  return [...found, { text: characters.slice(end).join(""), tokens: [] }];
}

showResults($("#score-form"), place, async (text, signal) => {
  const body = { inputs: text, top_n_tokens: 5, ...adapter() };
  showCode("score", body, "perplexity");
  const { tokens, perplexity } = await json("score", body, signal);
  const summary = perplexity
    ? `Perplexity ${perplexity.toFixed(1)}. Redder is more surprising. Point at a token for its alternatives; click it or press Enter to pin them.`
    : "The first token has nothing before it, and so no score. Write a little more.";
  pin(null);
  place.replaceChildren(note(summary), element("p", { id: "tokens", className: "plain" }, ...pieces(text, tokens).map(tokenView)), card);
});
