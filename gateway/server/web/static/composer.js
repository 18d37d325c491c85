// The message being written, with its images.

import { emptyMessage } from "./chat.js";
import { byId, el } from "./dom.js";
import { readImage } from "./images.js";
import { notify } from "./notices.js";

export class Composer {
  #form = byId("composer");
  #field = byId("prompt");
  // While there is an edit, the box shows that, and the draft waits.
  #state = { draft: emptyMessage(), edit: null };
  #shownImages;
  #isBusy = false;
  #changed;
  #reading = Promise.resolve();

  /**
   * `send` takes a message and the id of any version that it edits, and returns whether it went.
   * `changed` takes the draft and the edit.
   */
  constructor({ send, stop, changed }) {
    this.#changed = changed;
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit(send);
    });
    this.#field.addEventListener("input", () => this.#revise({ text: this.#field.value }));
    this.#field.addEventListener("keydown", (event) => {
      if (event.isComposing || event.key !== "Enter" || event.shiftKey) return;
      event.preventDefault();
      this.#form.requestSubmit();
    });
    byId("stop").addEventListener("click", (event) => {
      // Stop takes Send's place between the two clicks of a double click.
      if (event.detail < 2) stop();
    });
    byId("cancel-edit").addEventListener("click", () => this.cancelEdit());
    this.#acceptFiles();
  }

  set busy(isBusy) {
    this.#isBusy = isBusy;
    this.#drawButton();
  }

  show({ draft, edit }) {
    this.#state = { draft, edit };
    const { text, images } = this.#message;
    if (this.#field.value !== text) this.#field.value = text;
    byId("editing").hidden = !edit;
    this.#fitHeight();
    this.#drawImages(images);
    this.#drawButton();
  }

  /** Puts a sent message into the box. `edit` also has its version's id. */
  edit(edit) {
    const current = this.#state.edit;
    const isAnother = current?.id !== edit.id;
    const mayReplace = () => !current?.isRevised || confirm("Discard the edit that you have begun?");
    if (isAnother && mayReplace()) this.#change({ edit });
    this.#field.focus();
  }

  /** Brings the draft back. Returns whether there was an edit. */
  cancelEdit() {
    if (!this.#state.edit) return false;
    this.#change({ edit: null });
    this.#field.focus();
    return true;
  }

  get #message() {
    return this.#state.edit ?? this.#state.draft;
  }

  #change(changes) {
    this.show({ ...this.#state, ...changes });
    this.#changed(this.#state);
  }

  /** Changes the text or the images that are in the box. */
  #revise(changes) {
    const { draft, edit } = this.#state;
    if (edit) this.#change({ edit: { ...edit, ...changes, isRevised: true } });
    else this.#change({ draft: { ...draft, ...changes } });
  }

  async #submit(send) {
    await this.#reading;
    const { id: editedId, text: typed, images: attached } = this.#message;
    const message = { text: typed.trim(), images: attached };
    if (!message.text && !attached.length) return;
    notify("attachment", "");
    const wasSent = await send(message, editedId);
    if (!wasSent) return;
    if (editedId) {
      this.cancelEdit();
      return;
    }
    // More may have been typed while it waited for the server.
    const { text, images } = this.#state.draft;
    const draft = {
      text: text.startsWith(typed) ? text.slice(typed.length) : text,
      images: images.filter((image) => !attached.includes(image)),
    };
    this.#change({ draft });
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
    notify("attachment", "");
    for (const file of files) {
      this.#reading = this.#reading
        .then(() => readImage(file))
        .then((image) => this.#revise({ images: [...this.#message.images, image] }))
        .catch(() => notify("attachment", `${file.name} is not an image that this browser can read.`));
    }
  }

  #drawButton() {
    // An edit can be sent while a later turn's reply arrives.
    const offersStop = this.#isBusy && !this.#state.edit;
    const shown = byId(offersStop ? "stop" : "send");
    const gone = byId(offersStop ? "send" : "stop");
    const hadFocus = document.activeElement === gone;
    shown.hidden = false;
    gone.hidden = true;
    if (hadFocus) shown.focus();
  }

  #drawImages(images) {
    if (images === this.#shownImages) return;
    this.#shownImages = images;
    const items = images.map((image) => {
      const click = () => {
        this.#revise({ images: images.filter((other) => other !== image) });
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
