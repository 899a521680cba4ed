// The chat. A turn is a user's text and a reply from each model that is side by side.

import { events, Failure } from "./api.js";
import { showCode } from "./code.js";
import { addVersion, fresh, path, reopen, save, saved } from "./conversations.js";
import { $, button, codeBlock, copyButton, element, note, plural, submitOnEnter } from "./dom.js";
import { acceptImages, picture } from "./images.js";
import { markdown } from "./markdown.js";
import { sampling, settings } from "./settings.js";
import { forget, recall, remember } from "./storage.js";
import { arisen, busy, failure, onSubmit } from "./tasks.js";

const ROUTE = "v1/chat/completions";
const ENDINGS = {
  stopped: "Stopped before its end.",
  length: "Cut off at the limit. Raise Most tokens for a longer reply.",
  running: "Cut off by a reload.",
};
const form = $("#chat-form");
const log = $("#turns");
const list = $("#conversations");
const takeImages = acceptImages($("[data-view=chat]"), $("#attached"));
let open = reopen();
let writing = null; // the conversation that is getting a reply

function keep(conversation) {
  $("#unsaved").hidden = save(conversation);
  showList();
}

// Follows the end of the conversation, unless the reader has scrolled away from it.
function keepingPlace(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function replyView(reply, again, isNamed) {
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
      footer.replaceChildren(...(isRunning ? [note("Writing…")] : ending(reply, again)));
    });
  view.update(false);
  return view;
}

function ending(reply, again) {
  if (reply.failure) return [failure(reply.failure, again)];
  return [
    ...(reply.state in ENDINGS ? [element("p", { className: "warning" }, ENDINGS[reply.state])] : []),
    copyButton(() => reply.content),
    button("Regenerate", again),
    note(reply.speed),
  ];
}

function editor(parent, turn) {
  const field = element("textarea", { value: turn.text, required: true, ariaLabel: "Edited message" });
  const actions = element("div", { className: "actions" }, element("button", {}, "Send again"), button("Cancel", showAll));
  const onsubmit = (event) => {
    event.preventDefault();
    ask(parent, field.value, turn.images);
  };
  submitOnEnter(field);
  queueMicrotask(() => field.focus());
  return element("form", { onsubmit }, field, actions);
}

function versions(parent) {
  const count = parent.next.length;
  const step = (label, sign, by) => {
    const turnTo = () => {
      if (writing) return;
      parent.chosen = (parent.chosen + by + count) % count;
      keep(open);
      showAll();
    };
    return Object.assign(button(sign, turnTo), { ariaLabel: label });
  };
  const place = note(`${parent.chosen + 1} of ${count}`);
  return count > 1 && element("span", { className: "versions" }, step("Earlier version", "‹", -1), place, step("Later version", "›", 1));
}

function turnView(parent, turn) {
  const edit = button("Edit", () => writing || asked.replaceWith(editor(parent, turn)));
  const said = element("p", { className: "user plain" }, ...turn.images.map(picture), turn.text);
  const asked = element("div", { className: "asked" }, versions(parent), edit, said);
  const replies = turn.replies.map((reply) => replyView(reply, () => askAgain(parent, turn, reply), turn.replies.length > 1));
  return element("div", { className: "turn" }, asked, element("div", { className: "replies" }, ...replies));
}

function showList() {
  const all = saved();
  const title = (one) => path(one)[0].text.slice(0, 60);
  const unsaved = all.some(({ id }) => id === open.id) ? [] : [new Option("New chat", open.id)];
  list.replaceChildren(...unsaved, ...all.map((one) => new Option(title(one), one.id)));
  list.value = open.id;
  list.parentElement.hidden = !all.length;
}

function showAll() {
  const turns = path(open);
  log.replaceChildren(...turns.map((turn, index) => turnView(turns[index - 1] ?? open, turn)));
  showList();
}

// Each model sees its own earlier replies. A message that got no reply is not sent again.
function body(model, turn) {
  const { system, schema } = settings("system", "schema");
  const user = ({ text, images }) => {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  };
  const turns = path(open);
  const earlier = turns.slice(0, turns.indexOf(turn)).flatMap((one) => {
    const reply = one.replies.find((reply) => reply.model === model) ?? one.replies[0];
    return reply.content ? [user(one), { role: "assistant", content: reply.content }] : [];
  });
  return {
    model,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...earlier, user(turn)],
    ...sampling(),
    ...(schema && { response_format: { type: "json_schema", json_schema: { name: "reply", schema } } }),
  };
}

async function write(reply, turn, view, signal) {
  try {
    const asked = body(reply.model, turn);
    showCode(ROUTE, asked, "choices", 0, "message", "content");
    view.update(true);
    let began;
    for await (const { choices: [choice], usage, model } of events(ROUTE, { ...asked, stream: true, stream_options: { include_usage: true } }, signal)) {
      if (reply.model && model && model !== reply.model) {
        dispatchEvent(new Event("models-changed"));
        throw new Failure(`The server no longer has ${reply.model}. Choose a model, and send the message again.`);
      }
      began ??= performance.now();
      reply.content += choice?.delta.content ?? "";
      reply.reasoning += choice?.delta.reasoning_content ?? "";
      reply.state = choice?.finish_reason ?? reply.state;
      if (usage) reply.speed = speed(usage.completion_tokens, (performance.now() - began) / 1000);
      view.update(true);
    }
  } catch (error) {
    if (signal.aborted) reply.state = "stopped";
    else reply.failure = arisen(error);
  }
  view.update(false);
}

const speed = (tokens, seconds) => plural(tokens, "token") + (seconds > 0.05 ? `, ${((tokens - 1) / seconds).toFixed(0)} a second` : "");

const blank = (model) => ({ model, content: "", reasoning: "", state: "running", isJson: Boolean($("#settings").elements.schema.value.trim()) });

// `prepare` puts some blank replies into the conversation, and returns their turn and them.
function answer(prepare) {
  return busy(form, async (signal) => {
    const [turn, replies] = prepare();
    keep((writing = open));
    showAll();
    const shown = log.children[path(open).indexOf(turn)];
    const views = shown.querySelectorAll("article");
    if (shown === log.lastChild) log.scrollTop = log.scrollHeight;
    log.ariaBusy = true;
    await Promise.all(replies.map((reply) => write(reply, turn, views[turn.replies.indexOf(reply)], signal)));
    log.ariaBusy = false;
    keep(writing);
    writing = null;
  });
}

const ask = (parent, text, images) =>
  answer(() => {
    const { model = "", rival } = settings("model", "rival");
    const replies = [model, ...(rival ? [rival] : [])].map(blank);
    return [addVersion(parent, { text, images, replies }), replies];
  });

// One model's reply, in a new version of the turn unless there is nothing of it to keep.
const askAgain = (parent, turn, old) =>
  answer(() => {
    const reply = blank(turn.replies.length > 1 ? old.model : (settings("model").model ?? ""));
    const replies = turn.replies.map((one) => (one === old ? reply : one));
    return [old.content ? addVersion(parent, { ...turn, replies }) : Object.assign(turn, { replies }), [reply]];
  });

function show(conversation) {
  form.querySelector(".stop").click();
  open = conversation;
  remember("open", open.id, "sessionStorage");
  showAll();
  log.scrollTop = log.scrollHeight;
}

onSubmit(form, (text) => {
  form.reset();
  ask(path(open).at(-1) ?? open, text, takeImages());
});
$("#clear").onclick = () => show(fresh());
$("#delete").onclick = () => {
  if (writing || !confirm("Delete this conversation for good?")) return;
  forget(open.id);
  show(fresh());
};
list.onchange = () => show(recall(list.value) ?? fresh());
addEventListener("storage", ({ key }) => {
  if (key === `causeway.${open.id}` && !writing && !log.querySelector("form")) show(recall(open.id) ?? open);
  else showList();
});
addEventListener("pagehide", () => writing && save(writing));
show(open);
