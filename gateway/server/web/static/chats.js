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
      const wasChangedElsewhere = theirs && content(theirs) !== this.#stored;
      if (wasChangedElsewhere && !handlers.isBusy()) this.#open(theirs);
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
    const isStored = this.#handlers.leave();
    if (isStored || confirm("The browser cannot store this chat. Leave it all the same?")) this.#open(chat);
  }

  /** Stores the open chat. Returns false if the browser has no room for it. */
  save() {
    const chat = this.#current;
    if (content(chat) === this.#stored) return true;
    const entry = savedChat(chat.id);
    chat.changed = Date.now();
    const isEmpty = !titleOf(chat);
    if (isEmpty) entry.remove();
    else if (!entry.write(chat)) return false;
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
    chats.sort((a, b) => b.changed - a.changed);
    patch(byId("chats"), chats.map((chat) => this.#listItem(chat)));
  }

  #listItem(chat) {
    const title = titleOf(chat);
    const isOpen = chat.id === this.#current.id;
    const open = () => {
      if (!isOpen) this.switchTo(savedChat(chat.id).read(chat));
    };
    const remove = () => this.#delete(chat);
    return el(
      "li",
      { "data-id": chat.id },
      el("button", { class: "quiet", "aria-current": isOpen, click: open }, el("span", { dir: "auto" }, title)),
      el("button", { class: "quiet", "aria-label": `Delete ${title}`, click: remove }, "×"),
    );
  }
}

const content = ({ turns, draft }) => JSON.stringify([turns, draft]);

function titleOf({ turns, draft }) {
  const { text, images } = turns.length ? shownOf(turns[0]).message : draft;
  const title = text.trim().slice(0, TITLE_LENGTH) || images[0]?.name;
  if (title) return title;
  return turns.length ? "Untitled" : "";
}
