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
const hex = (byte) => byte.toString(16).toUpperCase().padStart(2, "0");
// A token that is only part of a character has bytes, and no text of its own.
const name = (token) => (token.bytes ? `bytes ${token.bytes.map(hex).join(" ")}` : JSON.stringify(token.text));

function describe(token) {
  const rows = token.top_tokens.map((one) => [name(one), chance(one), percent(chance(one))]);
  return [element("p", {}, `${name(token)} had ${percent(chance(token))}, and ranked ${token.rank}.`), bars(rows)];
}

function show(span) {
  card.hidden = !span;
  if (!span) return;
  card.replaceChildren(...span.tokens.flatMap(describe));
  const box = [...span.getClientRects()].at(-1);
  const around = place.getBoundingClientRect();
  card.style.top = `${box.bottom - around.top + 6}px`;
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
