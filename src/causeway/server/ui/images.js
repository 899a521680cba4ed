// Images that are pasted into a form or dropped on it, and wait there to be sent.

import { button, element } from "./dom.js";

export const picture = (src) => element("img", { src, alt: "An attached image", className: "picture" });

// Returns a function that takes the waiting images, as data URLs.
export function acceptImages(area, tray) {
  function attach(event, files) {
    const images = [...files].filter((file) => file.type.startsWith("image/"));
    if (images.length) event.preventDefault();
    for (const file of images) {
      const reader = new FileReader();
      const entry = tray.appendChild(element("span"));
      reader.onload = () => entry.append(picture(reader.result), button("Remove", () => entry.remove()));
      reader.readAsDataURL(file);
    }
  }
  area.onpaste = (event) => attach(event, event.clipboardData.files);
  area.ondrop = (event) => attach(event, event.dataTransfer.files);
  area.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  return () => {
    const taken = [...tray.querySelectorAll("img")].map((image) => image.src);
    tray.replaceChildren();
    return taken;
  };
}
