// What a reload keeps. A browser may refuse to store anything, and the page works without it.

export function recall(name, otherwise, area = "localStorage") {
  try {
    return JSON.parse(window[area].getItem(`causeway.${name}`)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

export function remember(name, value, area = "localStorage") {
  try {
    window[area].setItem(`causeway.${name}`, JSON.stringify(value));
    return true;
  } catch (error) {
    console.warn(`${name} will not outlast a reload`, error);
    return false;
  }
}

export const forget = (name) => names().includes(name) && localStorage.removeItem(`causeway.${name}`);

export function names() {
  try {
    return Object.keys(localStorage).flatMap((key) => key.match(/^causeway\.(.*)/)?.[1] ?? []);
  } catch {
    return [];
  }
}
