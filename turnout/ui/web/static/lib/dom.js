// Views describe the page, and `draw` changes only what differs. So a live refresh keeps the
// focus, the scroll position and typed text, and a string can only ever become a text node.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "checked", "indeterminate"]);
const drawn = new WeakMap();
let root, view, frame;
let afterwards = [];

/** `h("p.hint", {id: "x"}, "text", child, [keyed, children])`. False and null draw nothing. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const first = children[0];
  const props = first?.constructor === Object && !first.tag ? { ...children.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { tag, props, children };
}

export function mount(element, rootView) {
  [root, view] = [element, rootView];
  draw();
}

/** Draws before the next paint, and then calls `then`. Event handlers need not ask. */
export function redraw(then) {
  if (then) afterwards.push(then);
  frame ??= requestAnimationFrame(draw);
}

export function focusSoon(selector) {
  redraw(() => document.querySelector(selector)?.focus());
}

function draw() {
  frame = undefined;
  const focused = document.activeElement;
  const home = focused?.parentElement?.closest("[tabindex='-1']");
  patchChildren(root, [view()]);
  if (focused && !focused.isConnected && document.activeElement === document.body) {
    (home?.isConnected ? home : document.querySelector("main"))?.focus({ preventScroll: true });
  }
  const calls = afterwards;
  afterwards = [];
  for (const call of calls) call();
}

// A child with no key is known by its place, in which absent siblings count too.
function flatten(children, path, into) {
  children.forEach((child, place) => {
    if (Array.isArray(child)) flatten(child, `${path}${place}.`, into);
    else if (child !== null && child !== undefined && child !== false && child !== "") {
      let key = `${path}${child.tag ?? ""}:${child.props?.key ?? place}`;
      while (into.has(key)) key += "'";
      into.set(key, child);
    }
  });
  return into;
}

function patchChildren(parent, children) {
  const wanted = flatten(children, "", new Map());
  if (!drawn.has(parent)) drawn.set(parent, { props: {}, nodes: new Map() });
  const { nodes } = drawn.get(parent);
  for (const [key, node] of nodes) {
    if (wanted.has(key)) continue;
    nodes.delete(key);
    if (node.localName === "dialog") node.close(); // which hands the focus back
    node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const isNew = !nodes.has(key);
    if (isNew) nodes.set(key, create(parent, child));
    const node = nodes.get(key);
    // Moving a node blurs it, so the others move around the one that has the focus.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
    if (child.tag) patch(node, child);
    else if (node.data !== String(child)) node.data = child;
    if (isNew) child.props?.created?.(node);
  }
}

function create(parent, { tag }) {
  if (!tag) return document.createTextNode("");
  const inSvg = tag === "svg" || parent.namespaceURI === SVG;
  return inSvg ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function patch(element, { props, children }) {
  patchChildren(element, children);
  const record = drawn.get(element);
  const before = record.props;
  record.props = props;
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (name === "key" || name === "created") continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), dispatch);
    else if (PROPERTIES.has(name) && element.localName !== "option") {
      if (value !== undefined && element[name] !== value) element[name] = value;
    } else if (value !== before[name]) setAttribute(element, name, value);
  }
}

function setAttribute(element, name, value) {
  if (value === null || value === undefined) element.removeAttribute(name);
  else if (typeof value !== "boolean" || name.startsWith("aria-")) {
    element.setAttribute(name, value);
  } else element.toggleAttribute(name, value);
}

function dispatch(event) {
  drawn.get(event.currentTarget).props[`on${event.type}`]?.(event);
  redraw();
}
