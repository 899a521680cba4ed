// Calling the server, and spelling a call out as code.

const address = (path) => new URL(path, location.href).href;

export async function call(path, key, body, signal) {
  const response = await fetch(address(path), {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  });
  if (!response.ok) fail(await response.json());
  return response;
}

export function fail({ error }) {
  if (error) throw new Error(error.message ?? error);
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    for (const data of frames.map((frame) => frame.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      fail(event);
      yield event;
    }
  }
}

// The key is named, never shown, so that the code is safe to share.
export function asCode(path, hasKey, body) {
  const forShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const forPython = (value) =>
    value === true ? "True"
    : Array.isArray(value) ? `[${value.map(forPython).join(", ")}]`
    : typeof value === "object"
      ? `{${Object.entries(value).map(([k, v]) => `${forPython(k)}: ${forPython(v)}`).join(", ")}}`
      : JSON.stringify(value);
  const curl = [`curl -N ${forShell(address(path))}`, `-d ${forShell(JSON.stringify(body))}`];
  const python = [`    ${forPython(address(path))},`, `    json=${forPython(body)},`, "    timeout=None,"];
  if (hasKey) {
    curl.push('-H "Authorization: Bearer $CAUSEWAY_API_KEY"');
    python.push('    headers={"Authorization": "Bearer " + os.environ["CAUSEWAY_API_KEY"]},');
  }
  const opening = [...(hasKey ? ["import os"] : []), "import httpx", "", "reply = httpx.post("];
  return { curl: curl.join(" \\\n  "), python: [...opening, ...python, ")", "print(reply.text)"].join("\n") };
}
