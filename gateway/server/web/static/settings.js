// The model and sampling controls. An empty field sends nothing, so the model's default applies.

import { byId, el, setText } from "./dom.js";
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
      this.#showSystemPrompt();
    });
    byId("system-note").addEventListener("click", () => this.point("system"));
    this.#showSystemPrompt();
  }

  /** Leads to a field, by its name or its id. */
  point(name) {
    const field = this.#form.elements[name] ?? byId(name);
    this.#reveal();
    field.closest("details")?.setAttribute("open", "");
    field.focus();
  }

  turnOn(name) {
    if (!this.#form.elements[name].checked) this.#form.elements[name].click();
  }

  #showSystemPrompt() {
    const text = this.#form.elements.system.value.trim();
    byId("system-note").hidden = !text;
    setText(byId("system-note").firstChild, `System prompt: ${text}`);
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
    this.point(invalid.name);
    return invalid.reportValidity();
  }

  /** Returns the body of a chat request. */
  request(messages) {
    const { system, logprobs, truncate } = this.#form.elements;
    const numbers = [...this.#form.querySelectorAll("[type=number]")].filter(({ value }) => value);
    const preamble = system.value.trim() ? [{ role: "system", content: system.value }] : [];
    const body = {
      model: this.model || undefined,
      messages: [...preamble, ...messages],
      stream: true,
      stream_options: { include_usage: true },
    };
    for (const field of numbers) body[field.name] = field.valueAsNumber;
    if (logprobs.checked) {
      body.logprobs = true;
      body.top_logprobs = ALTERNATIVES;
    }
    if (truncate.checked) body.truncation = "auto";
    return body;
  }
}
