// The box for the next message, and its button, which sends or stops.

import { byId } from "./dom.js";
import { loadDraft, saveDraft } from "./storage.js";

// Safari ends a composition before it reports the key that ended it, but gives that key this code.
const INPUT_METHOD_KEY_CODE = 229;

const touchScreen = matchMedia("(hover: none)");

export function belongsToInputMethod(keyEvent) {
  return keyEvent.isComposing || keyEvent.keyCode === INPUT_METHOD_KEY_CODE;
}

export class Composer {
  #draft = byId("draft");
  #button = byId("send");
  #actions;
  #isWriting = false;
  #hasModel = false;

  /** `actions` has send(text) and stop(). */
  constructor(actions) {
    this.#actions = actions;
    this.#draft.value ||= loadDraft();
    this.#draft.addEventListener("input", () => this.#noteDraft());
    this.#draft.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || belongsToInputMethod(event)) return;
      event.preventDefault();
      this.#send();
    });
    this.#button.addEventListener("click", (event) => {
      const isDoubleClick = event.detail > 1; // whose second half would stop what the first half sent
      if (isDoubleClick) return;
      if (this.#isWriting) actions.stop();
      else this.#send();
    });
  }

  show({ isWriting, hasModel }) {
    this.#isWriting = isWriting;
    this.#hasModel = hasModel;
    this.#showButton();
  }

  /** Puts text back in the box, ahead of whatever has been typed since. */
  takeBack(text) {
    this.#draft.value = this.#draft.value === "" ? text : `${text}\n\n${this.#draft.value}`;
    this.#noteDraft();
    this.#draft.focus();
  }

  /** Does nothing on a touch screen, where the keyboard would cover what there is to read. */
  offerFocus() {
    if (!touchScreen.matches) this.#draft.focus();
  }

  get #canSend() {
    return this.#hasModel && !this.#isWriting && this.#draft.value.trim() !== "";
  }

  #send() {
    if (!this.#canSend) return;
    this.#actions.send(this.#draft.value.trimEnd());
    this.#draft.value = "";
    this.#noteDraft();
    this.offerFocus();
  }

  #noteDraft() {
    saveDraft(this.#draft.value);
    this.#showButton();
  }

  #showButton() {
    this.#button.setAttribute("aria-label", this.#isWriting ? "Stop" : "Send");
    this.#button.querySelector("use").setAttribute("href", this.#isWriting ? "#icon-stop" : "#icon-up");
    // Not `disabled`, which would drop the focus when an answer ends.
    this.#button.setAttribute("aria-disabled", !this.#isWriting && !this.#canSend);
  }
}
