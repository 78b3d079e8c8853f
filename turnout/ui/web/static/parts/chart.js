// The last two minutes of traffic, through the VPN and direct.

import { h } from "../lib/dom.js";
import { CHART_SECONDS } from "../lib/live.js";
import { rate } from "../lib/words.js";
import { badge } from "./controls.js";

const HEIGHT = 100;
const GAP_SECONDS = 5;
const SERIES = [
  { state: "direct", label: "Direct", sent: "direct_sent", received: "direct_received" },
  { state: "vpn", label: "VPN", sent: "tunnel_sent", received: "tunnel_received" },
];

const total = (sample, series) => sample[series.sent] + sample[series.received];

function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].find((step) => step * power >= value) * power;
}

/** Nothing is sampled while nobody watches, and a line across that time would be made up. */
function runs(samples) {
  const found = [];
  samples.forEach((sample, at) => {
    if (at === 0 || sample.time - samples[at - 1].time > GAP_SECONDS) found.push([]);
    found.at(-1).push(sample);
  });
  return found;
}

export function chart(samples) {
  const peaks = SERIES.map((series) => Math.max(0, ...samples.map((each) => total(each, series))));
  const top = roundedUp(Math.max(1000, ...peaks));
  const last = samples.at(-1);
  const x = (sample) => (CHART_SECONDS - (last.time - sample.time)).toFixed(1);
  const curve = (series, run) => {
    const y = (sample) => (HEIGHT * (1 - total(sample, series) / top)).toFixed(1);
    const line = `M${run.map((sample) => `${x(sample)} ${y(sample)}`).join("L")}`;
    return h(
      "g",
      { class: series.state },
      h("path.area", { d: `${line}V${HEIGHT}H${x(run[0])}z` }),
      h("path.line", { d: line }),
    );
  };
  const legend = (series) =>
    h(
      "li",
      badge(series.state, series.label),
      h("span", `${rate(last?.[series.received] ?? 0)} in, ${rate(last?.[series.sent] ?? 0)} out`),
    );
  const summary = SERIES.map((series, at) => `${series.label} peaked at ${rate(peaks[at])}`);
  return h(
    "div.chart",
    h("ul.legend", SERIES.toReversed().map(legend)),
    h(
      "div.scale",
      { "aria-hidden": true },
      [top, top / 2, 0].map((each) => h("span", rate(each))),
    ),
    h(
      "svg",
      {
        viewBox: `0 0 ${CHART_SECONDS} ${HEIGHT}`,
        preserveAspectRatio: "none",
        role: "img",
        "aria-label": `Traffic in the last two minutes. ${summary.join(". ")}.`,
      },
      h("path.grid", {
        d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0 ${y}H${CHART_SECONDS}`).join(""),
      }),
      SERIES.map((series) => runs(samples).map((run) => curve(series, run))),
    ),
    h("div.times", { "aria-hidden": true }, h("span", "2 min ago"), h("span", "now")),
  );
}
