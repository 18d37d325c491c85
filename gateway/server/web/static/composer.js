// The message being written, with its attachments.

import { emptyMessage } from "./chat.js";
import { hasSound } from "./dictation.js";
import { byId, copy, el } from "./dom.js";
import { previewOf, readAttachment } from "./images.js";
import { notify } from "./notices.js";

export class Composer {
  #form = byId("composer");
  #field = byId("prompt");
  // While there is an edit, the box shows that, and the draft waits.
  #state = { draft: emptyMessage(), edit: null };
  #shownImages;
  #isBusy = false;
  #hears = false;
  #isSpeechOnly = false;
  #changed;
  #transcribe;
  #reading = Promise.resolve();

  /**
   * `send` takes a message and the id of any version that it edits, and returns whether it went.
   * `changed` takes the draft and the edit. `transcribe` takes an audio file.
   */
  constructor({ send, stop, changed, transcribe }) {
    this.#transcribe = transcribe;
    this.#changed = changed;
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit(send);
    });
    this.#field.addEventListener("input", () => this.#revise({ text: this.#field.value }));
    this.#field.addEventListener("keydown", (event) => {
      if (event.isComposing || event.key !== "Enter" || event.shiftKey || this.#isSpeechOnly) return;
      event.preventDefault();
      this.#form.requestSubmit();
    });
    byId("stop").addEventListener("click", (event) => {
      // Stop takes Send's place between the two clicks of a double click.
      if (event.detail < 2) stop();
    });
    byId("cancel-edit").addEventListener("click", () => this.cancelEdit());
    byId("copy").addEventListener("click", ({ target }) => copy(this.#field.value, target));
    this.#acceptFiles();
  }

  /** Shows the controls that the server's models have a use for. */
  offer({ chats, hears }) {
    this.#hears = hears;
    this.#isSpeechOnly = hears && !chats;
    document.body.classList.toggle("speech-only", this.#isSpeechOnly);
    byId("record").hidden = !hears;
    byId("copy").hidden = !(this.#isSpeechOnly && navigator.clipboard);
    const accepted = [!this.#isSpeechOnly && "image/*,.pdf", hears && "audio/*,.webm,.mp4"];
    byId("files").accept = accepted.filter(Boolean).join(",");
    this.#field.placeholder = this.#isSpeechOnly ? "The transcript" : "Write a message";
  }

  /** Adds a transcript to what is in the box. */
  append(transcript) {
    const { text } = this.#message;
    const gap = this.#isSpeechOnly ? "\n\n" : " ";
    this.#revise({ text: /\S$/.test(text) ? text + gap + transcript : text + transcript });
    // Whoever is filling in another field keeps it.
    if (!document.activeElement.matches("input, select, textarea")) this.#field.focus();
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
      if (!this.#isSpeechOnly && !hasSound(file)) this.#read(file);
      else if (this.#hears) this.#transcribe(file);
      else notify("attachment", `This server has no speech model to transcribe ${file.name}.`);
    }
  }

  #read(file) {
    this.#reading = this.#reading
      .then(() => readAttachment(file))
      .then((image) => this.#revise({ images: [...this.#message.images, image] }))
      .catch((error) => notify("attachment", error.message));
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
      return el("li", {}, previewOf(image), remove);
    });
    byId("attachments").replaceChildren(...items);
  }

  #fitHeight() {
    this.#field.style.height = "auto";
    if (this.#field.value) this.#field.style.height = `${this.#field.scrollHeight}px`;
  }
}
