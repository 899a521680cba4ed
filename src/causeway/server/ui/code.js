// The last request, as curl and as Python that print its reply. The key is named, never shown.

import { address, apiKey } from "./api.js";
import { $, codeBlock } from "./dom.js";
import { recall, remember } from "./storage.js";

const KEY = 'os.environ["CAUSEWAY_API_KEY"]';
const forShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function forPython(value) {
  if (value === null || typeof value === "boolean") return { null: "None", true: "True", false: "False" }[value];
  if (Array.isArray(value)) return `[${value.map(forPython).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map((pair) => pair.map(forPython).join(": ")).join(", ")}}`;
}

function curl(path, body, keys) {
  const print = `import json, sys; print(json.load(sys.stdin)${keys})`;
  return [
    `curl -sS --fail-with-body ${forShell(address(path))}`,
    ...(apiKey() ? ['-H "Authorization: Bearer $CAUSEWAY_API_KEY"'] : []),
    `-d ${forShell(JSON.stringify(body))}`,
    `| python3 -c ${forShell(print)}`,
  ].join(" \\\n  ");
}

const withOpenAI = (body) => [
  "from openai import OpenAI",
  "",
  `client = OpenAI(base_url=${forPython(address("v1"))}, api_key=${apiKey() ? KEY : '"none"'})`,
  "reply = client.chat.completions.create(",
  ...Object.entries(body).map(([name, value]) => `    ${name}=${forPython(value)},`),
  ")",
  "print(reply.choices[0].message.content)",
];

const withHttpx = (path, body, keys) => [
  "import httpx",
  "",
  "reply = httpx.post(",
  `    ${forPython(address(path))},`,
  `    json=${forPython(body)},`,
  ...(apiKey() ? [`    headers={"Authorization": "Bearer " + ${KEY}},`] : []),
  "    timeout=None,",
  ")",
  `print(reply.raise_for_status().json()${keys})`,
];

// `way` leads from the reply's JSON to what is printed.
export function showCode(path, body, ...way) {
  const keys = way.map((key) => `[${forPython(key)}]`).join("");
  const lines = body.messages ? withOpenAI(body) : withHttpx(path, body, keys);
  const python = [...(apiKey() ? ["import os"] : []), ...lines].join("\n");
  const code = { curl: curl(path, body, keys), Python: python };
  remember("code", code, "sessionStorage");
  show(code);
}

function show(code) {
  $("#code > div").replaceChildren(...Object.entries(code).map((block) => codeBlock(...block)));
  $("#code").hidden = !Object.keys(code).length;
}

show(recall("code", {}, "sessionStorage"));
