// Markdown and formulas. The server parses them into a tree of [tag, attributes, ...children].

import { json } from "./api.js";
import { codeBlock, element } from "./dom.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";

function build(node, inMath) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...children] = node;
  if (tag === "pre") return codeBlock(attributes.language, children.join(""));
  inMath ||= tag === "math";
  const made = inMath ? document.createElementNS(MATHML, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.map((child) => build(child, inMath)));
  return made;
}

// An element that shows a text which may grow. Until the server has parsed it, it shows as it is.
export function markdown(text = "", aroundChange = (change) => change()) {
  const view = element("div", { className: "prose" });
  const asItIs = (text) => element("p", { className: "plain" }, text);
  let shown = "";
  let isParsing = false;
  view.show = async (latest) => {
    text = latest;
    if (!shown && text) aroundChange(() => view.replaceChildren(asItIs(text)));
    if (isParsing) return;
    isParsing = true;
    while (shown !== text) {
      const source = text;
      const tree = await json("ui/markdown", { text: source }).catch(() => null);
      aroundChange(() => view.replaceChildren(...(tree?.map((node) => build(node)) ?? [asItIs(source)])));
      shown = source;
      await new Promise((resume) => setTimeout(resume, 50 + source.length / 100));
    }
    isParsing = false;
  };
  view.show(text);
  return view;
}
