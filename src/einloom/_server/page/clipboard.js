// Copying text, with a word on the button about how it went.

import { announce } from "./dom.js";

const FEEDBACK_MILLISECONDS = 1500;

export async function copyFromButton(button, text) {
  const outcome = (await copy(text)) ? "Copied" : "Could not copy";
  const label = button.querySelector("span");
  label.textContent = outcome;
  announce(outcome);
  setTimeout(() => (label.textContent = "Copy"), FEEDBACK_MILLISECONDS);
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that is served over plain HTTP to another machine has no navigator.clipboard.
    return copyThroughSelection(text);
  }
}

function copyThroughSelection(text) {
  const focused = document.activeElement;
  const holder = document.createElement("textarea");
  holder.className = "unseen";
  holder.readOnly = true; // keeps a phone's keyboard shut
  holder.value = text;
  document.body.append(holder);
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  focused?.focus({ preventScroll: true });
  return copied;
}
