// What this browser remembers. With storage switched off, it lasts until the page is closed.

const fallback = new Map();

export function recall(name) {
  try {
    return localStorage.getItem(`turnout.${name}`);
  } catch {
    return fallback.get(name) ?? null;
  }
}

export function remember(name, value) {
  try {
    if (value === null) localStorage.removeItem(`turnout.${name}`);
    else localStorage.setItem(`turnout.${name}`, value);
  } catch {
    fallback.set(name, value);
  }
}
