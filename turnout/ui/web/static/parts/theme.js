import { remember } from "../lib/storage.js";
import { iconButton } from "./controls.js";

const NEXT = { system: "light", light: "dark", dark: "system" };
const NAMES = { system: "same as the system", light: "light", dark: "dark" };

export function themeButton() {
  const { dataset } = document.documentElement;
  const theme = dataset.theme in NEXT ? dataset.theme : "system";
  return iconButton(theme, `Theme: ${NAMES[theme]}`, () => {
    dataset.theme = NEXT[theme];
    remember("theme", dataset.theme);
  });
}
