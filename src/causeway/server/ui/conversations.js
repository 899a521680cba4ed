// The saved conversations. Each is a tree of turns, so that no edit or new reply loses an old one.
//
// A conversation and a turn both have `next`, the versions of the turn that follows, and `chosen`,
// the index of the one that is shown. Each conversation has its own key, so tabs lose nothing.

import { forget, names, recall, remember } from "./storage.js";

const PREFIX = "chat.";
const newId = () => PREFIX + Math.random().toString(36).slice(2);

export const fresh = () => ({ id: newId(), next: [], chosen: 0 });

export function path(conversation) {
  const turns = [];
  for (let turn = conversation; (turn = turn.next[turn.chosen]); ) turns.push(turn);
  return turns;
}

export function addVersion(parent, { text, images = [], replies }) {
  parent.chosen = parent.next.push({ text, images, replies, next: [], chosen: 0 }) - 1;
  return parent.next.at(-1);
}

export const saved = () =>
  names().filter((name) => name.startsWith(PREFIX)).map((id) => recall(id)).filter(Boolean).sort((a, b) => b.updated - a.updated);

// False if its images had to be left out, or if nothing could be stored.
export function save(conversation) {
  const stored = recall(conversation.id);
  if (stored && stored.updated !== conversation.updated) conversation.id = newId(); // another tab wrote to it
  conversation.updated = Date.now();
  remember("open", conversation.id, "sessionStorage");
  if (remember(conversation.id, conversation)) return true;
  remember(conversation.id, JSON.parse(JSON.stringify(conversation, (key, value) => (key === "images" ? [] : value))));
  return false;
}

// The one that this tab had open, or else the newest.
export function reopen() {
  const flat = recall("turns", []); // one conversation, as the first release stored it
  if (flat.length) {
    const conversation = fresh();
    flat.reduce(addVersion, conversation);
    if (save(conversation)) forget("turns");
  }
  const id = recall("open", null, "sessionStorage");
  return (id ? recall(id) : saved()[0]) ?? fresh();
}
