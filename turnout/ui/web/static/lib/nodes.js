// Looks nodes and groups up, follows their choices, and searches and sorts them.

import { live } from "./live.js";
import { finder } from "./search.js";

export const NO_VPN = new Map([
  ["direct", "Goes direct, with no VPN"],
  ["block", "Blocks its traffic"],
]);
export const ORDERS = [
  ["config", "As configured"],
  ["name", "By name"],
  ["latency", "Fastest first"],
];

const indexes = new WeakMap();
const collator = new Intl.Collator(undefined, { numeric: true });

export function nodeNamed(name) {
  const { nodes } = live.status;
  if (!indexes.has(nodes)) indexes.set(nodes, new Map(nodes.map((node) => [node.name, node])));
  return indexes.get(nodes).get(name);
}

export const titleOf = (name) => nodeNamed(name)?.title || name;

/** Where the members in use lead: a node, direct, block, or a group that uses none. */
export function endOf(name) {
  const member = nodeNamed(name)?.member;
  return member ? endOf(member) : name;
}

/** The nodes among `names`, and those in the groups among them. */
export function nodesBehind(names) {
  const seen = new Set(names);
  for (const name of seen) nodeNamed(name)?.members.forEach((member) => seen.add(member));
  return [...seen].filter((name) => nodeNamed(name)?.kind === "node");
}

/** Groups come first, since a rule more often names one. */
export function routeNames() {
  const { nodes } = live.status;
  const names = (isNode) =>
    nodes.filter(({ kind }) => (kind === "node") === isNode).map(({ name }) => name);
  return [...names(false), ...names(true)];
}

export function matches(name, query) {
  const node = nodeNamed(name);
  const server = node?.kind === "node" ? node.description : "";
  return finder(query)(name, titleOf(name), server);
}

export function sorted(names, order) {
  const slowness = (name) => {
    const node = nodeNamed(name);
    return node?.up === false ? 2e9 : (node?.latency_ms ?? 1e9);
  };
  if (order === "name") return names.toSorted((a, b) => collator.compare(titleOf(a), titleOf(b)));
  return order === "latency" ? names.toSorted((a, b) => slowness(a) - slowness(b)) : names;
}
