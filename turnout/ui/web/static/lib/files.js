// Files on the user's side. The daemon is only ever sent their contents.

import { MAX_FILE_BYTES } from "./api.js";
import { bytes } from "./words.js";

const MAX_LIST_BYTES = 32 * 2 ** 20;

function checked(file, most = MAX_FILE_BYTES) {
  if (file.size <= most) return file;
  throw new Error(
    `${file.name} is too big to send from here: the most is ${bytes(most)}.`,
  );
}

export const textOf = (file) => checked(file).text();

export async function base64Of(file) {
  const reader = new FileReader();
  reader.readAsDataURL(new Blob([checked(file, MAX_LIST_BYTES)]));
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) throw new Error(`${file.name} cannot be read. Choose it again.`);
  return reader.result.split(",")[1] ?? "";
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
