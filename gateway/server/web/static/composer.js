// The message being written, with its images.

import { byId, el, setText } from "./dom.js";
import { readImage } from "./images.js";

export class Composer {
  #form = byId("composer");
  #field = byId("prompt");
  #images = [];
  #changed;
  #reading = Promise.resolve();

  /** `send` takes a message and whether it replaces the last, and returns whether it went. */
  constructor({ send, stop, changed }) {
    this.#changed = changed;
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit(send);
    });
    this.#field.addEventListener("input", () => {
      this.#fitHeight();
      changed();
    });
    this.#field.addEventListener("keydown", (event) => {
      if (event.isComposing || event.key !== "Enter" || event.shiftKey) return;
      event.preventDefault();
      this.#form.requestSubmit();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) stop();
    });
    byId("stop").addEventListener("click", (event) => {
      // Stop takes Send's place between the two clicks of a double click.
      if (event.detail < 2) stop();
    });
    byId("keep-last").addEventListener("click", () => {
      this.draft = { ...this.draft, editing: false };
    });
    this.#acceptFiles();
  }

  set busy(busy) {
    const shown = byId(busy ? "stop" : "send");
    const gone = byId(busy ? "send" : "stop");
    const hadFocus = document.activeElement === gone;
    shown.hidden = false;
    gone.hidden = true;
    if (hadFocus) shown.focus();
  }

  get draft() {
    return { text: this.#field.value, images: this.#images, editing: !byId("editing").hidden };
  }

  set draft({ text, images, editing }) {
    this.#field.value = text;
    byId("editing").hidden = !editing;
    this.#fitHeight();
    this.#setImages(images);
  }

  /** Puts a sent message back, ahead of whatever has been typed since. */
  edit({ text, images }) {
    const texts = [text, this.#field.value].filter(Boolean);
    const together = { text: texts.join("\n"), images: [...images, ...this.#images], editing: true };
    if (!this.draft.editing) this.draft = together;
    this.#field.focus();
  }

  warn(text) {
    byId("notice").hidden = !text;
    setText(byId("notice"), text);
  }

  async #submit(send) {
    await this.#reading;
    const typed = this.#field.value;
    const message = { text: typed.trim(), images: this.#images };
    if (!message.text && !message.images.length) return;
    this.warn("");
    const wasSent = await send(message, this.draft.editing);
    if (!wasSent) return;
    // More may have been typed while it waited for the server.
    const { text, images } = this.draft;
    this.draft = {
      text: text.startsWith(typed) ? text.slice(typed.length) : text,
      images: images.filter((image) => !message.images.includes(image)),
    };
  }

  #acceptFiles() {
    const picker = byId("files");
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#attach([...picker.files]);
      picker.value = "";
    });
    const take = (event, { files }) => {
      if (!files.length) return;
      event.preventDefault();
      this.#attach([...files]);
    };
    this.#field.addEventListener("paste", (event) => {
      // Office programs put a picture of the copied text beside the text.
      if (!event.clipboardData.types.includes("text/rtf")) take(event, event.clipboardData);
    });
    document.addEventListener("dragover", (event) => event.preventDefault());
    document.addEventListener("drop", (event) => take(event, event.dataTransfer));
  }

  #attach(files) {
    this.warn("");
    for (const file of files) {
      this.#reading = this.#reading
        .then(() => readImage(file))
        .then((image) => this.#setImages([...this.#images, image]))
        .catch(() => this.warn(`${file.name} is not an image that this browser can read.`));
    }
  }

  #setImages(images) {
    this.#images = images;
    const items = images.map((image) => {
      const click = () => {
        this.#setImages(images.filter((other) => other !== image));
        this.#field.focus();
      };
      const remove = el("button", { type: "button", "aria-label": `Remove ${image.name}`, click }, "×");
      return el("li", {}, el("img", { src: image.url, alt: image.name }), remove);
    });
    byId("attachments").replaceChildren(...items);
    this.#changed();
  }

  #fitHeight() {
    this.#field.style.height = "auto";
    if (this.#field.value) this.#field.style.height = `${this.#field.scrollHeight}px`;
  }
}
