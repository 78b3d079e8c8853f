// Signs in, follows the address bar, and draws the frame around each screen.

import { get, signIn } from "./lib/api.js";
import { focusSoon, h, mount, redraw } from "./lib/dom.js";
import { connect, live } from "./lib/live.js";
import { currentRoute, linkTo } from "./lib/route.js";
import { bannersView } from "./parts/banners.js";
import { button, empty, problem } from "./parts/controls.js";
import { dialogView } from "./parts/dialog.js";
import { glyph } from "./parts/glyphs.js";
import { noticesButton } from "./parts/notices.js";
import { themeButton } from "./parts/theme.js";
import { toastsView } from "./parts/toasts.js";
import { undoButton } from "./parts/undo.js";
import { apps } from "./screens/apps.js";
import { dashboard } from "./screens/dashboard.js";
import { devices } from "./screens/devices.js";
import { flows } from "./screens/flows.js";
import { isPairedDevice } from "./screens/pairings.js";
import { rules } from "./screens/rules.js";
import { settings } from "./screens/settings.js";
import { usage } from "./screens/usage.js";
import { welcome } from "./screens/welcome.js";

const TABS = { dashboard, apps, devices, rules, flows, usage, settings };
const SCREENS = { ...TABS, welcome };
let route = null;
let refusal = null; // why the link did not sign this browser in

function showAddress({ screen, detail }) {
  history.replaceState(null, "", linkTo(screen, detail));
}

async function follow() {
  const ticket = location.hash.match(/^#ticket=(.+)/)?.[1];
  if (ticket) {
    history.replaceState(null, "", "/");
    refusal = await signIn(ticket).catch((error) => error);
  }
  if (ticket || !route) connect();
  const wanted = currentRoute();
  if (!Object.hasOwn(SCREENS, wanted.screen)) wanted.screen = await landing();
  const moved = wanted.screen !== route?.screen;
  if (moved && route && (await SCREENS[route.screen].mayLeave?.()) === false) {
    return showAddress(route);
  }
  if (moved && route) {
    scrollTo(0, 0);
    focusSoon("h1");
  }
  showAddress((route = wanted));
  SCREENS[route.screen].enter?.(route.detail);
  document.title = `${SCREENS[route.screen].title} · Turnout`;
  redraw();
}

async function landing() {
  const setup = await get("setup").catch(() => null);
  return setup?.fresh ? "welcome" : "dashboard";
}

const logo = () => h("span.logo", glyph("turnout"));

function signedOut() {
  const [how, command] = isPairedDevice
    ? [
        "To sign in, scan a code from Settings, Phones on a device that is signed in, or run " +
          "this on the router:",
        "turnout web --pair",
      ]
    : [
        "To sign in, open Turnout from your applications menu, or run this in a terminal:",
        "turnout web",
      ];
  return h(
    "main.signed-out",
    h(
      "div.card",
      logo(),
      h("h1", "You are signed out"),
      h("p", how),
      h("p", h("code", command)),
      problem(refusal),
    ),
  );
}

function navigation() {
  const tab = ([name, { title }]) =>
    h(
      "a",
      { href: linkTo(name), "aria-current": name === route.screen ? "page" : null },
      glyph(name),
      title,
    );
  return h(
    "nav.tabs",
    { "aria-label": "Screens" },
    button("Skip to the content", () => focusSoon("h1"), { kind: "skip" }),
    h("p.brand", logo(), "Turnout"),
    Object.entries(TABS).map(tab),
  );
}

function page() {
  if (live.link === "signed-out") return signedOut();
  if (!route) return h("main", empty("Connecting to Turnout…"));
  const screen = SCREENS[route.screen];
  return h(
    "div.frame",
    navigation(),
    h(
      "main",
      { tabindex: -1 },
      h(
        "header",
        h("h1", { tabindex: -1 }, screen.title),
        undoButton(),
        noticesButton(),
        themeButton(),
      ),
      bannersView(screen === welcome),
      h(
        "div.stack.screen",
        { key: route.screen, class: live.link === "away" && "stale" },
        live.status ? screen.view(route.detail) : empty("Connecting to Turnout…"),
      ),
    ),
  );
}

mount(document.getElementById("app"), () => [page(), dialogView(), toastsView()]);
addEventListener("hashchange", follow);
follow();
