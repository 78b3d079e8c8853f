import { get, post } from "./api.js";

const POLL_MS = 400;

/** Has the daemon fetch lists or subscriptions, and throws with the reason of each that fails. */
export async function fetchSources(names, onlyMissing = false) {
  let transfers = await post("downloads", { names, only_missing: onlyMissing });
  const started = new Set(transfers.map((transfer) => transfer.name));
  while (transfers.some((transfer) => !transfer.done)) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    transfers = (await get("downloads")).filter((transfer) => started.has(transfer.name));
  }
  const failures = transfers
    .filter((transfer) => transfer.error)
    .map(({ name, error }) => `Could not download ${name}: ${error}`);
  if (failures.length) throw new Error(failures.join("\n"));
}
