// The status bar, which stays at the bottom of the viewport at any scroll position.
import { createElement, getElement } from "./dom.js";

const PROGRESS_DELAY_MS = 200;
let progressTimer = null;

export function showErrors(messages) {
  getElement("errors").append(...messages.map((textContent) => createElement("li", { textContent })));
  getElement("alerts").hidden = getElement("errors").childElementCount === 0;
}

export function clearErrors() {
  getElement("errors").replaceChildren();
  getElement("alerts").hidden = true;
}

export function showOffline(isOffline) {
  getElement("offline").hidden = !isOffline;
}

// Without `fraction` the bar is indeterminate. It appears after a delay, so that a quick request causes no flicker.
export function showProgress(message, fraction = null) {
  const activity = getElement("activity");
  activity.querySelector("span").textContent = message;
  const bar = activity.querySelector("progress");
  if (fraction === null) bar.removeAttribute("value");
  else bar.value = fraction;
  progressTimer ??= setTimeout(() => (activity.hidden = false), PROGRESS_DELAY_MS);
}

export function hideProgress() {
  clearTimeout(progressTimer);
  progressTimer = null;
  getElement("activity").hidden = true;
}

export function showLastChange(description) {
  getElement("last-change").hidden = description === null;
  getElement("last-change").querySelector("span").textContent = description;
}

getElement("dismiss").onclick = clearErrors;
