// The dialog for the system prompt, the temperature and the key.

import { byId } from "./dom.js";

export class SettingsDialog {
  #dialog = byId("settings");
  #system = byId("system");
  #temperature = byId("temperature");
  #key = byId("key");
  #rememberKey = byId("remember-key");
  #formerTemperature = null;

  /** `onDone(settings, key)` is called however the dialog is left, so that Escape does not throw a long prompt away. */
  constructor(onDone) {
    this.#dialog.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#dialog.close();
      onDone(this.#enteredSettings(), this.#enteredKey());
    });
    this.#dialog.addEventListener("cancel", () => onDone(this.#enteredSettings(), this.#enteredKey()));
  }

  get isOpen() {
    return this.#dialog.open;
  }

  open(settings, key) {
    this.#formerTemperature = settings.temperature;
    this.#system.value = settings.system;
    this.#temperature.value = settings.temperature ?? "";
    this.#key.value = key.value;
    this.#rememberKey.checked = key.remember;
    this.#dialog.showModal();
  }

  focusKey() {
    this.#key.focus();
    this.#key.select();
  }

  #enteredSettings() {
    return { system: this.#system.value, temperature: this.#enteredTemperature() };
  }

  #enteredTemperature() {
    if (!this.#temperature.validity.valid) return this.#formerTemperature;
    return this.#temperature.value === "" ? null : this.#temperature.valueAsNumber;
  }

  #enteredKey() {
    return { value: this.#key.value.trim(), remember: this.#rememberKey.checked };
  }
}
