// Files on the user's side. The daemon is only ever sent their contents.

import { MAX_FILE_BYTES } from "./api.js";
import { bytes } from "./words.js";

function checked(file) {
  if (file.size <= MAX_FILE_BYTES) return file;
  throw new Error(
    `${file.name} is too big to send from here: the most is ${bytes(MAX_FILE_BYTES)}.`,
  );
}

export const textOf = (file) => checked(file).text();

export async function base64Of(file) {
  const contents = new Uint8Array(await checked(file).arrayBuffer());
  return btoa(Array.from(contents, (byte) => String.fromCharCode(byte)).join(""));
}

/** A name that the daemon accepts for a node or a list, made from free text. */
export function nameFrom(text) {
  return text
    .replace(/[^A-Za-z0-9_-]+/g, "-")
    .replace(/^[-_]+|-+$/g, "")
    .slice(0, 40);
}

export const stemOf = (file) => nameFrom(file.name.replace(/\.[^.]*$/, ""));

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/yaml" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
