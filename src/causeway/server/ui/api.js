// Calling the server. Whatever goes wrong becomes a Failure, which says what to do.

import { $ } from "./dom.js";
import { recall } from "./storage.js";

const PATIENCE = 4000; // milliseconds

$("#key").value = recall("key", "", "sessionStorage");

export const address = (path) => new URL(path, location.href).href;
export const apiKey = () => $("#key").value.trim();

export class Failure extends Error {
  // `field` is what needs changing, if that is known: a setting, "key" or "server".
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

const sentence = (error) => String(error.message ?? error).replace(/^./, (c) => c.toUpperCase()).replace(/([^.?])$/, "$1.");

async function refusal(response) {
  if (response.status === 401) {
    const advice = apiKey() ? "The server did not accept this API key. Correct it" : "This server needs an API key. Enter it";
    return new Failure(`${advice}, and try again.`, "key");
  }
  const { error } = await response.json().catch(() => ({}));
  if (!error) return new Failure(`The server answered with status ${response.status}. Check that it is running, and try again.`);
  if (error.code === "context_length_exceeded") {
    return new Failure("This is longer than the model's context. Shorten it, or start a new chat.");
  }
  return new Failure(sentence(error), error.param === "response_format" ? "schema" : undefined);
}

// A slow reply is no fault while the server says that it is healthy. If it does not, the page is told.
function watched(waiting) {
  const check = async () => {
    const health = await fetch(address("health"), { signal: AbortSignal.timeout(PATIENCE) }).catch(() => ({}));
    if (timer) dispatchEvent(new Event(health.ok ? "healthy" : "silent"));
  };
  let timer = setInterval(check, PATIENCE);
  return waiting.finally(() => (timer = clearInterval(timer)));
}

export async function call(path, body, signal) {
  if (/[^ -~]/.test(apiKey())) throw new Failure("An API key has only plain letters, digits and signs. Correct it.", "key");
  const headers = { "Content-Type": "application/json", ...(apiKey() && { Authorization: `Bearer ${apiKey()}` }) };
  const options = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal };
  const response = await watched(fetch(address(path), options)).catch(() => {
    throw new Failure("The server cannot be reached. Check that it is running, and try again.", "server");
  });
  if (!response.ok) throw await refusal(response);
  dispatchEvent(new Event("answered"));
  return response;
}

const broken = () => new Failure("The connection broke before the reply was finished. Try again.");

export async function json(path, body, signal) {
  return (await call(path, body, signal)).json().catch(() => Promise.reject(broken()));
}

// The events up to the closing [DONE]. A stream that ends without one has failed.
export async function* events(path, body, signal) {
  const reader = (await call(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await watched(reader.read()).catch(() => ({}));
    if (value === undefined) throw broken();
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    for (const data of frames.map((frame) => frame.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Failure(sentence(event.error));
      yield event;
    }
  }
}
