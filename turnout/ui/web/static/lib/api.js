// Calls to the control API.

import { recall, remember } from "./storage.js";

const PATIENCE_MS = 90_000;
export const MAX_FILE_BYTES = 1_500_000; // as base64, it still fits in one request

// Edits that are refused if their name is taken.
const ADDITIONS = ["AddNode", "AddGroup", "AddSubscription", "SaveProfile"];

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export async function request(path, { body, signal = AbortSignal.timeout(PATIENCE_MS) } = {}) {
  const token = recall("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const options = { headers, signal, cache: "no-store" };
  if (body !== undefined) {
    headers["Content-Type"] = "application/json";
    Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  }
  let response;
  try {
    response = await fetch(`/v1/${path}`, options);
  } catch {
    throw new ApiError("Turnout did not answer. Once it is back, check whether this took effect.");
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  if (response.status === 401) dispatchEvent(new Event("signedout"));
  throw new ApiError(problem.error ?? `Turnout answered ${response.status}.`, response.status);
}

export async function get(path, query) {
  return (await request(query ? `${path}?${new URLSearchParams(query)}` : path)).json();
}

export async function post(path, body = {}) {
  const send = async (body) => (await request(path, { body })).json();
  try {
    return await send(body);
  } catch (error) {
    const revision = error.status === 409 && body.revision && (await takeInHandEdit(body));
    if (!revision) throw error;
    return send({ ...body, revision });
  }
}

/**
 * Has the daemon read a file that was edited behind its back; until then every save is refused.
 * Gives the new revision if the refused save can overwrite nothing of that edit.
 */
async function takeInHandEdit({ revision, edits }) {
  const before = await get("outline");
  if (before.revision !== revision) return null;
  await post("reload").catch((error) => {
    if (error.status !== 400) throw error;
    const advice = "The settings file was edited by hand and has a mistake. Mend it, then try again";
    throw new ApiError(`${advice}: ${error.message}`, 400);
  });
  const after = await get("outline");
  const contents = (outline) =>
    JSON.stringify({ ...outline, revision: null, rules: outline.rules.map(({ rule }) => rule) });
  const onlyAdds = edits?.every(({ op, replace }) => ADDITIONS.includes(op) && !replace);
  return onlyAdds || contents(before) === contents(after) ? after.revision : null;
}

/** All of the edits or none, and only if the configuration is still at `revision`. */
export function edit(revision, ...edits) {
  return post("edit", { edits, revision });
}

export async function signIn(ticket) {
  remember("token", (await post("web/session", { ticket })).token);
}
