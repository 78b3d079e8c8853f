// Line drawings on a 24-unit grid. Each route has a shape of its own, so colour is never needed.

import { h } from "../lib/dom.js";

const RING = "M12 4a8 8 0 1 0 0 16 8 8 0 0 0 0-16z";
const PATHS = {
  vpn: "M12 3l8 3v6c0 4.5-3.2 7.7-8 9-4.8-1.3-8-4.5-8-9V6z",
  direct: "M4 12h15M13 6l6 6-6 6",
  inactive: RING,
  blocked: `${RING}M6.5 6.5l11 11`,
  turnout: "M8 20V4m0 13.5C8 11 17 12 17 4",
  dashboard: "M4 4h7v9H4zM15 4h5v5h-5zM15 13h5v7h-5zM4 17h7v3H4z",
  apps: "M4 4h6v6H4zM14 4h6v6h-6zM4 14h6v6H4zM14 17l2.5 2.5L21 14",
  devices: "M13 16H3V5h15v3M7 20h6M16 11h5v9h-5z",
  rules: "M9 6h11M9 12h11M9 18h11M4 6h1M4 12h1M4 18h1",
  usage: "M5 20v-8M12 20V4M19 20V9",
  flows: "M4 8h15M15 4l4 4-4 4M20 16H5M9 12l-4 4 4 4",
  settings:
    "M4 7h9M19 7h1M4 17h1M11 17h9M16 4a3 3 0 1 0 0 6 3 3 0 0 0 0-6zM8 14a3 3 0 1 0 0 6 3 3 0 0 0 0-6z",
  bell: "M4 17h16l-2-3v-4a6 6 0 0 0-12 0v4zM10 21h4",
  light:
    "M12 8a4 4 0 1 0 0 8 4 4 0 0 0 0-8zM12 2v2M12 20v2M2 12h2M20 12h2M5 5l1.4 1.4M17.6 17.6L19 19M5 19l1.4-1.4M17.6 6.4L19 5",
  dark: "M20 14a8 8 0 1 1-10-10 7 7 0 0 0 10 10z",
  system: "M3 5h18v11H3zM8 20h8M12 16v4",
  star: "M12 3.5l2.6 5.5 6 .8-4.4 4.2 1.1 6-5.3-2.9-5.3 2.9 1.1-6-4.4-4.2 6-.8z",
  grip: "M5 8h14M5 12h14M5 16h14",
  close: "M6 6l12 12M18 6L6 18",
  add: "M12 5v14M5 12h14",
  check: "M5 12.5l4.5 4.5L19 7",
  remove: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  refresh: "M20 4v5h-5M19.5 9A8 8 0 1 0 20 13",
  undo: "M9 4L4 9l5 5M4 9h10a5.5 5.5 0 0 1 0 11h-3",
  edit: "M4 20l1-4L16.5 4.5l3 3L8 19zM14 7l3 3",
  previous: "M15 5l-7 7 7 7",
  next: "M9 5l7 7-7 7",
  info: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18zM12 11v5M12 8v.1",
  warning: "M12 4l9.5 16h-19zM12 10v4M12 17v.1",
  error: "M8 3h8l5 5v8l-5 5H8l-5-5V8zM12 8v5M12 16v.1",
};

export function glyph(name) {
  return h(
    "svg.glyph",
    { class: `glyph-${name}`, viewBox: "0 0 24 24", "aria-hidden": true },
    name === "mixed" && [
      h("path.half-vpn", { d: "M12 4a8 8 0 0 0 0 16z" }),
      h("path.half-direct", { d: "M12 4a8 8 0 0 1 0 16" }),
    ],
    name !== "mixed" && h("path", { d: PATHS[name] }),
  );
}
