// The playground's three views. Text from a model or a user only ever goes in as a text node.

import { asCode, call, events, fail } from "./api.js";

const $ = (selector) => document.querySelector(selector);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function bar(label, share, note) {
  const cells = [label, element("progress", { value: share, ariaLabel: label }), note];
  return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
}

function sampling() {
  const filled = [...new FormData($("#settings"))].filter(([, value]) => value !== "");
  return Object.fromEntries(filled.map(([name, value]) => [name, Number(value)]));
}

function report(error) {
  $("#error").textContent = error?.message ?? "";
  $("#error").hidden = !error;
}

// Runs `work(text, post)` when a form is submitted, with its buttons, errors and code kept in step.
function onSubmit(form, work) {
  const [go, stop] = [form.querySelector("button"), form.querySelector(".stop") ?? {}];
  form.elements.text.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    go.click();
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    const abort = new AbortController();
    const post = (path, body) => {
      const code = asCode(path, Boolean($("#key").value), body);
      [$("#curl").textContent, $("#python").textContent] = [code.curl, code.python];
      return call(path, $("#key").value, body, abort.signal);
    };
    stop.onclick = () => abort.abort();
    [go.disabled, stop.disabled] = [true, false];
    report(null);
    try {
      await work(form.elements.text.value, post);
    } catch (error) {
      if (!abort.signal.aborted) report(error);
    }
    [go.disabled, stop.disabled] = [false, true];
  };
}

let conversation = [];

onSubmit($("#chat-form"), async (text, post) => {
  const asked = [...conversation, { role: "user", content: text }];
  const body = { messages: asked, ...sampling(), stream: true, stream_options: { include_usage: true } };
  const response = await post("v1/chat/completions", body);
  const reply = { role: "assistant", content: "" };
  const [thought, bubble] = [element("p", { className: "reasoning" }), element("p", { className: "assistant" })];
  conversation = [...asked, reply];
  $("#chat-form").reset();
  $("#turns").append(element("p", { className: "user" }, text), thought, bubble);
  let [began, tokens] = [null, 0];
  for await (const { choices, usage } of events(response)) {
    const { content = "", reasoning_content: reasoning = "" } = choices[0]?.delta ?? {};
    bubble.textContent = reply.content += content;
    thought.textContent += reasoning;
    $("#turns").scrollTop = $("#turns").scrollHeight;
    began ??= performance.now();
    tokens = usage?.completion_tokens ?? tokens + 1;
    const seconds = (performance.now() - began) / 1000;
    $("#speed").value = `${tokens} tokens` + (seconds > 0.05 ? `, ${((tokens - 1) / seconds).toFixed(0)} a second` : "");
  }
});

$("#clear").onclick = () => {
  $("#chat-form .stop").click();
  conversation = [];
  $("#turns").replaceChildren();
  $("#speed").value = "";
};

function showAlternatives(token) {
  const chance = (one) => Math.exp(one.logprob);
  const title = `${JSON.stringify(token.text)} had ${percent(chance(token))}, and ranked ${token.rank}. The likeliest were:`;
  const rows = token.top_tokens.map((one) => bar(JSON.stringify(one.text), chance(one), percent(chance(one))));
  $("#alternatives").replaceChildren(element("caption", {}, title), ...rows);
}

onSubmit($("#score-form"), async (text, post) => {
  const scored = await (await post("score", { inputs: text, top_n_tokens: 5 })).json();
  const characters = [...text]; // offsets count code points
  let shown = 0;
  const spans = scored.tokens.map((token) => {
    const own = characters.slice(shown, token.end).join(""); // a shared character goes to its first token
    const span = element("span", { hidden: !own }, own);
    shown = Math.max(shown, token.end);
    if (token.logprob === null) return span;
    span.style.setProperty("--surprise", Math.min(0.75, -token.logprob / 14));
    span.tabIndex = 0;
    span.onfocus = span.onmouseenter = () => showAlternatives(token);
    return span;
  });
  $("#tokens").replaceChildren(...spans, characters.slice(shown).join(""));
  $("#alternatives").replaceChildren(element("caption", {}, "Redder is more surprising. Point at a token, or tab to it."));
  $("#summary").value = scored.perplexity ? `perplexity ${scored.perplexity.toFixed(1)}, ${scored.bits_per_byte?.toFixed(2)} bits a byte` : "";
});

onSubmit($("#math-form"), async (text, post) => {
  const samples = Number($("#math-form").elements.samples.value);
  const reply = await (await post("solve", { inputs: text, samples, force_answer: true, ...sampling() })).json();
  fail(reply);
  $("#verdict").textContent = reply.final_answer === null ? "No solution had an answer."
    : `${reply.final_answer}, with ${percent(reply.confidence)} confidence (${reply.confidence_source})`;
  $("#votes").replaceChildren(...reply.votes.map(({ answer, count }) => bar(answer, count / samples, `${count}`)));
  $("#solution").textContent = reply.answer;
});

function showView() {
  const links = [...document.querySelectorAll("nav a")];
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    $(`[data-view=${link.hash.slice(1)}]`).hidden = link !== current;
  }
}

async function showModel() {
  try {
    $("#model").textContent = (await (await call("info", $("#key").value)).json()).model_id;
    report(null);
  } catch (error) {
    report(error);
  }
}

window.onhashchange = showView;
$("#key").onchange = showModel;
showView();
showModel();
