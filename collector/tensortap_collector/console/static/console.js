// Conveniences only: every page works without this file.
"use strict";

const THEME = "tensortap-theme";
const root = document.documentElement;
// Before the first paint, so that the page does not flash in the other theme.
root.dataset.theme = localStorage.getItem(THEME) ?? "";

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : systemIsDark.matches);

addEventListener("DOMContentLoaded", () => {
  const button = document.getElementById("theme");
  const label = () => (button.textContent = isDark() ? "Light theme" : "Dark theme");
  label();
  systemIsDark.addEventListener("change", label);
  button.hidden = false;
  button.addEventListener("click", () => {
    root.dataset.theme = isDark() ? "light" : "dark";
    localStorage.setItem(THEME, root.dataset.theme);
    label();
  });
});

// After Back, a browser restores what was last chosen in a form, which this page does not show.
// It does that after this event's listeners, hence the timeout.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted && performance.getEntriesByType("navigation")[0]?.type !== "back_forward") return;
  setTimeout(() => document.querySelectorAll("form.filters").forEach((form) => form.reset()));
});

// Arrow keys change a closed list at each step, so a keyboard applies filters with the button.
let byKeyboard = false;
addEventListener("pointerdown", () => (byKeyboard = false));
addEventListener("change", ({ target }) => {
  if (!byKeyboard && target.matches(".filters select")) target.form.requestSubmit();
});

addEventListener("keydown", (event) => {
  byKeyboard = true;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select, textarea")) return;
  if (event.key === "/") {
    event.preventDefault();
    const search = "input[type=search]";
    (document.querySelector(`main ${search}`) ?? document.querySelector(search))?.focus();
  } else if (event.key === "j" || event.key === "k") {
    const links = [...document.querySelectorAll("a.row-link")];
    const row = document.activeElement.closest("tr");
    const at = links.findIndex((link) => link.closest("tr") === row);
    links[Math.max(at + (event.key === "j" ? 1 : -1), 0)]?.focus();
  }
});
