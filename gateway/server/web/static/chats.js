// The conversations that this browser keeps, and their list.

import { byId, el, patch } from "./dom.js";
import { randomId } from "./generation.js";
import { openChat, savedChat, savedChatIds, savedTurns } from "./storage.js";

const VERSION = 1;
const TITLE_LENGTH = 80;

/** A turn has a version for each time that it was sent, and shows one of them. */
export function newChat(turns = []) {
  const draft = { text: "", images: [], editing: false };
  return { version: VERSION, id: randomId(), changed: Date.now(), turns, draft };
}

export const shownOf = (turn) => turn.versions[turn.shown];

export class Chats {
  #handlers;
  #current;
  // As this tab last read or wrote it, so that an idle tab never overwrites a busy one's work.
  #stored;

  /** `open` takes a chat. `leave` ends the open one's work, and returns whether that is stored. */
  constructor(handlers) {
    this.#handlers = handlers;
    addEventListener("storage", () => {
      const theirs = savedChat(this.#current.id).read(null);
      if (theirs && content(theirs) !== this.#stored && !handlers.isBusy()) this.#open(theirs);
      this.#draw();
    });
  }

  restore() {
    // An earlier release kept one conversation, in the tab.
    const earlier = savedTurns.read([]).map((version) => ({ versions: [version], shown: 0 }));
    const chat = savedChat(openChat.read("")).read(null) ?? newChat(earlier);
    if (earlier.length && savedChat(chat.id).write(chat)) savedTurns.remove();
    this.#open(chat);
  }

  switchTo(chat) {
    if (!this.#handlers.leave() && !confirm("The browser cannot store this chat. Leave it all the same?")) return;
    this.#open(chat);
  }

  /** False if the browser has no room for it. */
  save() {
    const chat = this.#current;
    if (content(chat) === this.#stored) return true;
    const shelf = savedChat(chat.id);
    chat.changed = Date.now();
    if (!(titleOf(chat) ? shelf.write(chat) : shelf.remove())) return false;
    this.#stored = content(chat);
    this.#draw();
    return true;
  }

  #open(chat) {
    this.#current = chat;
    this.#stored = content(chat);
    openChat.write(chat.id);
    this.#handlers.open(chat);
    this.#draw();
  }

  #delete(chat) {
    if (!confirm(`Delete "${titleOf(chat)}"?`)) return;
    if (chat.id === this.#current.id) {
      this.#handlers.leave();
      this.#open(newChat());
    }
    savedChat(chat.id).remove();
    this.#draw();
  }

  #draw() {
    const chats = savedChatIds().map((id) => savedChat(id).read(null)).filter(Boolean);
    const items = chats.sort((a, b) => b.changed - a.changed).map((chat) => {
      const [title, isOpen] = [titleOf(chat), chat.id === this.#current.id];
      const click = () => isOpen || this.switchTo(savedChat(chat.id).read(chat));
      return el(
        "li",
        { "data-id": chat.id },
        el("button", { class: "quiet", "aria-current": isOpen, click }, el("span", { dir: "auto" }, title)),
        el("button", { class: "quiet", "aria-label": `Delete ${title}`, click: () => this.#delete(chat) }, "×"),
      );
    });
    patch(byId("chats"), items);
  }
}

const content = ({ turns, draft }) => JSON.stringify([turns, draft]);

function titleOf({ turns, draft }) {
  const { text, images } = turns.length ? shownOf(turns[0]).message : draft;
  return text.trim().slice(0, TITLE_LENGTH) || images[0]?.name || (turns.length ? "Untitled" : "");
}
