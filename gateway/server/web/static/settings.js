// The model and sampling controls. An empty field sends nothing, so the model's default applies.

import { byId, el } from "./dom.js";
import { savedSettings } from "./storage.js";

const ALTERNATIVES = 5;

const property = (field) => (field.type === "checkbox" ? "checked" : "value");

export class Settings {
  #form = byId("settings");
  #saved = savedSettings.read({});
  #reveal;

  constructor(reveal) {
    this.#reveal = reveal;
    for (const field of this.#form.elements) {
      if (field.name in this.#saved) field[property(field)] = this.#saved[field.name];
    }
    this.#form.addEventListener("input", ({ target }) => {
      this.#saved[target.name] = target[property(target)];
      savedSettings.write(this.#saved);
    });
  }

  set models(names) {
    const { model } = this.#form.elements;
    model.replaceChildren(...names.map((name) => el("option", { value: name }, name)));
    if (names.includes(this.#saved.model)) model.value = this.#saved.model;
  }

  get model() {
    return this.#form.elements.model.value;
  }

  /** Points out a field whose value cannot be sent, if there is one. */
  check() {
    const invalid = this.#form.querySelector(":invalid");
    if (!invalid) return true;
    this.#reveal();
    invalid.closest("details")?.setAttribute("open", "");
    return invalid.reportValidity();
  }

  request(messages) {
    const { system, logprobs, truncate } = this.#form.elements;
    const numbers = [...this.#form.querySelectorAll("[type=number]")].filter(({ value }) => value);
    const preamble = system.value.trim() ? [{ role: "system", content: system.value }] : [];
    return {
      model: this.model || undefined,
      messages: [...preamble, ...messages],
      stream: true,
      stream_options: { include_usage: true },
      ...Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber])),
      ...(logprobs.checked && { logprobs: true, top_logprobs: ALTERNATIVES }),
      ...(truncate.checked && { truncation: "auto" }),
    };
  }
}
