// Building the page. Text from a model or a user only ever goes in as a text node.

export const $ = (selector) => document.querySelector(selector);
export const percent = (share) => (share < 0.001 ? "< 0.1%" : `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`);
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const note = (text) => element("p", { className: "note" }, text);
export const button = (label, onclick) => element("button", { type: "button", className: "small", onclick }, label);

export function bars(rows) {
  const row = ([label, share, figure]) =>
    [label, element("progress", { value: share, ariaLabel: figure }), figure].map((cell) => element("td", {}, cell));
  return element("table", { className: "bars" }, ...rows.map((one) => element("tr", {}, ...row(one))));
}

export function copyButton(text) {
  const copy = button("Copy", async () => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text());
    } else {
      // A page that came over plain HTTP from another machine has no clipboard object.
      const field = document.body.appendChild(element("textarea", { value: text() }));
      field.select();
      document.execCommand("copy");
      field.remove();
    }
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  });
  return copy;
}

export const codeBlock = (title, text) =>
  element("figure", {}, element("figcaption", {}, title, copyButton(() => text)), element("pre", { tabIndex: 0 }, text));

export function submitOnEnter(field) {
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    field.form.querySelector("button").click();
  };
}
