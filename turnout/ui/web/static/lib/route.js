// The address after `#/` names the screen, and then what it shows.

export function currentRoute() {
  const [screen, ...rest] = location.hash.replace(/^#\/?/, "").split("/");
  try {
    return { screen, detail: decodeURIComponent(rest.join("/")) };
  } catch {
    return { screen, detail: "" };
  }
}

export function linkTo(screen, detail) {
  return detail ? `#/${screen}/${encodeURIComponent(detail)}` : `#/${screen}`;
}

export function go(screen, detail) {
  location.hash = linkTo(screen, detail);
}
