// The message being written, with its images.

import { byId, el, setText } from "./dom.js";
import { readImage } from "./images.js";

export class Composer {
  #form = byId("composer");
  #field = byId("prompt");
  #images = [];
  #reading = Promise.resolve();

  /** `send` takes a message, and returns whether it went. */
  constructor({ send, stop }) {
    this.#form.addEventListener("submit", async (event) => {
      event.preventDefault();
      await this.#reading;
      const message = { text: this.#field.value.trim(), images: this.#images };
      if (!message.text && !message.images.length) return;
      this.warn("");
      if (send(message)) this.#fill("", []);
    });
    this.#field.addEventListener("input", () => this.#fitHeight());
    this.#field.addEventListener("keydown", (event) => {
      if (event.isComposing) return;
      if (event.key === "Escape") stop();
      if (event.key !== "Enter" || event.shiftKey) return;
      event.preventDefault();
      this.#form.requestSubmit();
    });
    byId("stop").addEventListener("click", stop);
    this.#acceptFiles();
  }

  set busy(busy) {
    const [shown, gone] = (busy ? ["stop", "send"] : ["send", "stop"]).map(byId);
    const hadFocus = document.activeElement === gone;
    shown.hidden = false;
    gone.hidden = true;
    if (hadFocus) shown.focus();
  }

  /** Puts a sent message back, ahead of whatever has been typed since. */
  restore({ text, images }) {
    const texts = [text, this.#field.value].filter(Boolean);
    this.#fill(texts.join("\n"), [...images, ...this.#images]);
    this.#field.focus();
  }

  warn(text) {
    byId("notice").hidden = !text;
    setText(byId("notice"), text);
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

  #fill(text, images) {
    this.#field.value = text;
    this.#fitHeight();
    this.#setImages(images);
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
  }

  #fitHeight() {
    this.#field.style.height = "auto";
    if (this.#field.value) this.#field.style.height = `${this.#field.scrollHeight}px`;
  }
}
