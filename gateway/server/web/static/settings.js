// The model and sampling controls. An empty field sends nothing, so the model's default applies.

import { byId, el, patch, setText } from "./dom.js";
import { savedDefaults, sharedSettings } from "./storage.js";

const ALTERNATIVES = 5;

const property = (field) => (field.type === "checkbox" ? "checked" : "value");

/** Returns a new chat's settings: each as it was last set, in any chat and any tab. */
export const defaultSettings = () => savedDefaults.read(null) ?? sharedSettings.read({});

export class Settings {
  #form = byId("settings");
  #chat;
  // Null until the server has listed them.
  #models = null;
  #speechModels = [];
  #reveal;

  /** `changed` takes a field's name and its value. */
  constructor({ reveal, changed }) {
    this.#reveal = reveal;
    const { model, withoutPictures } = this.#form.elements;
    this.#form.addEventListener("input", ({ target }) => {
      const value = target[property(target)];
      changed(target.name, value);
      // Leaving pictures out is a remedy for one chat with one model.
      if (target === model) changed(withoutPictures.name, false);
      if (target !== withoutPictures) savedDefaults.write({ ...defaultSettings(), [target.name]: value });
      this.show(this.#chat);
    });
    byId("system-note").addEventListener("click", () => this.point("system"));
  }

  /** Fills the fields with a chat's settings. */
  show(chat) {
    if (chat !== this.#chat) this.#form.reset();
    this.#chat = chat;
    for (const field of this.#form.querySelectorAll("input, textarea")) {
      const value = chat.settings[field.name];
      // Setting a field to the value that it has would disturb whoever types in it.
      if (value !== undefined && value !== field[property(field)]) field[property(field)] = value;
    }
    this.#showModels();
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

  offer(chatModels, speechModels) {
    this.#models = chatModels;
    this.#speechModels = speechModels;
    this.#showModels();
  }

  #showModels() {
    if (!this.#models) return;
    this.#showSpeechModels();
    const wanted = this.#chat.settings.model;
    const options = this.#models.map((name) => el("option", { value: name }, name));
    // A chat that has begun never passes to another model unasked.
    const isGone = wanted && !this.#models.includes(wanted) && this.#chat.versions.length > 0;
    if (isGone) options.push(el("option", { value: wanted }, `${wanted} (not on this server)`));
    const { model } = this.#form.elements;
    patch(model, options);
    model.selectedIndex = Math.max(0, options.findIndex(({ value }) => value === wanted));
  }

  #showSpeechModels() {
    const names = this.#speechModels;
    const { transcriber } = this.#form.elements;
    byId("speech-settings").hidden = names.length === 0;
    patch(transcriber, names.map((name) => el("option", { value: name }, name)));
    transcriber.selectedIndex = Math.max(0, names.indexOf(this.#chat.settings.transcriber));
  }

  /** The fields of a request for a transcript. */
  get transcription() {
    const { transcriber, language } = this.#form.elements;
    const code = language.value.trim().toLowerCase();
    return code ? { model: transcriber.value, language: code } : { model: transcriber.value };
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
