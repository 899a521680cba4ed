// The playground's frame: its views, the key, and what it learns of the server.

import "./chat.js";
import "./likelihood.js";
import "./math.js";
import { apiKey, json } from "./api.js";
import { $ } from "./dom.js";
import { offer } from "./settings.js";
import { remember } from "./storage.js";
import { arisen, failure, isShown, settle } from "./tasks.js";

function showView() {
  const links = [...document.querySelectorAll("nav a")];
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    $(`[data-view=${link.hash.slice(1)}]`).hidden = link !== current;
  }
  document.body.dataset.current = current.hash.slice(1);
}

async function connect() {
  const key = apiKey();
  try {
    const [info, models] = await Promise.all([json("info"), json("v1/models")]);
    $("#model").textContent = info.model_id;
    offer(models.data.map((model) => model.id), info.max_best_of);
    $("#connection").replaceChildren();
  } catch (error) {
    if (key === apiKey()) announce(error);
  }
}

// Above every view, unless a reply shows the same cause already.
function announce(error) {
  $("#connection").replaceChildren();
  if (!error.field || !isShown(error.field)) $("#connection").append(failure(arisen(error), connect));
}

// As it is typed: on leaving the field, a notice that went away would move the page under a click.
let typing;
$("#key").oninput = () => {
  remember("key", apiKey(), "sessionStorage");
  clearTimeout(typing);
  typing = setTimeout(connect, 300);
};
addEventListener("answered", () => ["key", "server"].forEach(settle));
addEventListener("healthy", () => settle("server"));
addEventListener("silent", () => announce({ message: "The server is not answering. Check its log, or wait.", field: "server" }));
addEventListener("models-changed", connect);
addEventListener("hashchange", showView);
showView();
connect();
