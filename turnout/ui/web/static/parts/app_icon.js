// An application's icon, or its initial. Icons need the token, so each is fetched as it scrolls
// into view, a few at a time.

import { request } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";

const AT_ONCE = 2;
const TINTS = 6;
const urls = new Map(); // null while it is awaited, and for one that cannot be shown
const waiting = [];
let fetching = 0;

const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const id = target.dataset.app;
    if (isIntersecting || !target.isConnected) observer.unobserve(target);
    if (!isIntersecting || urls.has(id)) continue;
    urls.set(id, null);
    waiting.push(id);
    fetchNext();
  }
});

async function fetchNext() {
  if (fetching >= AT_ONCE || !waiting.length) return;
  const id = waiting.pop();
  fetching++;
  try {
    const response = await request(`apps/icon?${new URLSearchParams({ id })}`);
    urls.set(id, URL.createObjectURL(await response.blob()));
    redraw();
  } catch (error) {
    if (!error.status) urls.delete(id); // Turnout was away, so it is worth another try
  }
  fetching--;
  fetchNext();
}

export function appIcon({ id, name, has_icon: hasIcon }) {
  const url = urls.get(id);
  if (url) return h("img.app-icon", { src: url, alt: "", onerror: () => urls.set(id, null) });
  const tint = [...id].reduce((sum, letter) => sum + letter.codePointAt(0), 0) % TINTS;
  return h("span.app-icon", {
    key: `${hasIcon} ${id}`,
    class: `tint-${tint}`,
    "aria-hidden": true,
    "data-app": id,
    "data-initial": (name.match(/[\p{L}\p{N}]/u)?.[0] ?? "?").toUpperCase(),
    created: (element) => hasIcon && observer.observe(element),
  });
}
