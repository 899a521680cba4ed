// The chat. A turn is a user's text and a reply from each model that is side by side.

import { events } from "./api.js";
import { showCode } from "./code.js";
import { $, button, codeBlock, copyButton, element, note, plural, submitOnEnter } from "./dom.js";
import { markdown } from "./markdown.js";
import { sampling, settings } from "./settings.js";
import { recall, remember } from "./storage.js";
import { busy, failure, onSubmit } from "./tasks.js";

const ROUTE = "v1/chat/completions";
const ENDINGS = {
  stopped: "Stopped before its end.",
  length: "Cut off at the limit. Raise Most tokens for a longer reply.",
  running: "Cut off by a reload.",
};
const form = $("#chat-form");
const log = $("#turns");
let turns = recall("turns", []);

const save = () => remember("turns", turns);

// Follows the end of the conversation, unless the reader has scrolled away from it.
function keepingPlace(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function replyView(reply, index, isNamed) {
  const thought = element("p", { className: "plain" });
  const folded = element("details", {}, element("summary", {}, "Reasoning"), thought);
  const content = reply.isJson ? element("div") : markdown("", keepingPlace);
  const footer = element("footer");
  const view = element("article", { className: "assistant" }, isNamed && element("h2", {}, reply.model), folded, content, footer);
  view.update = (isRunning) =>
    keepingPlace(() => {
      thought.textContent = reply.reasoning;
      folded.hidden = !reply.reasoning;
      if (!reply.isJson) content.show(reply.content);
      else if (reply.content) content.replaceChildren(codeBlock("json", reply.content));
      view.ariaBusy = isRunning;
      footer.replaceChildren(...(isRunning ? [note("Writing…")] : ending(reply, index)));
    });
  view.update(false);
  return view;
}

function ending(reply, index) {
  const again = () => ask(index, turns[index].text);
  if (reply.failure) return [failure(reply.failure, again)];
  return [
    ...(reply.state in ENDINGS ? [element("p", { className: "warning" }, ENDINGS[reply.state])] : []),
    copyButton(() => reply.content),
    button("Regenerate", again),
    note(reply.speed),
  ];
}

function editor(index) {
  const field = element("textarea", { value: turns[index].text, required: true, ariaLabel: "Edited message" });
  const actions = element("div", { className: "actions" }, element("button", {}, "Send again"), button("Cancel", showAll));
  const onsubmit = (event) => {
    event.preventDefault();
    ask(index, field.value);
  };
  submitOnEnter(field);
  queueMicrotask(() => field.focus());
  return element("form", { onsubmit }, field, actions);
}

function turnView(turn, index) {
  const edit = button("Edit", () => log.ariaBusy === "true" || asked.replaceWith(editor(index)));
  const asked = element("div", { className: "asked" }, edit, element("p", { className: "user plain" }, turn.text));
  const replies = turn.replies.map((reply) => replyView(reply, index, turn.replies.length > 1));
  return element("div", { className: "turn" }, asked, element("div", { className: "replies" }, ...replies));
}

const showAll = () => log.replaceChildren(...turns.map(turnView));

// Each side sees its own earlier replies.
function body(side) {
  const { system, schema } = settings("system", "schema");
  const messages = turns.flatMap(({ text, replies }) => {
    const { content } = replies[side] ?? replies[0];
    return [{ role: "user", content: text }, ...(content ? [{ role: "assistant", content }] : [])];
  });
  return {
    model: turns.at(-1).replies[side].model,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...messages],
    ...sampling(),
    ...(schema && { response_format: { type: "json_schema", json_schema: { name: "reply", schema } } }),
  };
}

async function write(reply, side, view, signal) {
  try {
    const asked = body(side);
    if (side === 0) showCode(ROUTE, asked, "choices", 0, "message", "content");
    view.update(true);
    let began;
    for await (const { choices: [choice], usage } of events(ROUTE, { ...asked, stream: true, stream_options: { include_usage: true } }, signal)) {
      began ??= performance.now();
      reply.content += choice?.delta.content ?? "";
      reply.reasoning += choice?.delta.reasoning_content ?? "";
      reply.state = choice?.finish_reason ?? reply.state;
      if (usage) reply.speed = speed(usage.completion_tokens, (performance.now() - began) / 1000);
      view.update(true);
    }
  } catch ({ message, field }) {
    if (signal.aborted) reply.state = "stopped";
    else reply.failure = { message, field };
  }
  view.update(false);
}

const speed = (tokens, seconds) => plural(tokens, "token") + (seconds > 0.05 ? `, ${((tokens - 1) / seconds).toFixed(0)} a second` : "");

// It replaces the turn at `index`, and all that follow.
function ask(index, text) {
  return busy(form, async (signal) => {
    const { model = "", rival } = settings("model", "rival");
    const isJson = Boolean($("#settings").elements.schema.value.trim());
    const replies = [model, ...(rival ? [rival] : [])].map((model) => ({ model, content: "", reasoning: "", state: "running", isJson }));
    turns = [...turns.slice(0, index), { text, replies }];
    save();
    for (const stale of [...log.children].slice(index)) stale.remove();
    const views = log.appendChild(turnView(turns[index], index)).querySelectorAll("article");
    log.scrollTop = log.scrollHeight;
    log.ariaBusy = true;
    await Promise.all(replies.map((reply, side) => write(reply, side, views[side], signal)));
    log.ariaBusy = false;
    save();
  });
}

onSubmit(form, (text) => {
  form.reset();
  ask(turns.length, text);
});
$("#clear").onclick = () => {
  form.querySelector(".stop").click();
  turns = [];
  save();
  showAll();
};
addEventListener("pagehide", save);
showAll();
log.scrollTop = log.scrollHeight;
