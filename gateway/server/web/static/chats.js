// The chats that this browser keeps, in step with its storage and so with other tabs.

import { titleOf } from "./chat.js";
import { decode, encode, isOutdated } from "./format.js";
import { merge } from "./merge.js";
import { notify } from "./notices.js";
import { savedChat, savedChatIds, savedTurns } from "./storage.js";
import { fromTabTurns } from "./upgrade.js";

const NO_ROOM = "The browser cannot store your latest changes, so a reload would lose them. Deleting a chat may make room.";

export class Chats {
  #handlers;
  #byId = new Map();
  #unsaved = new Set();
  // If one of these is missing from storage, another tab has deleted it.
  #storedIds = new Set();
  // Deleted in this tab.
  #deletedIds = new Set();
  // Deleted in any tab. The end of a reply must not store one of these again.
  #forgotten = new WeakSet();

  /**
   * `merged` and `deleted` take a chat, and `listChanged` nothing.
   * `isArriving` says whether this tab is receiving a reply.
   */
  constructor(handlers) {
    this.#handlers = handlers;
    for (const id of savedChatIds()) this.#read(id);
    addEventListener("storage", () => this.#catchUp());
    // A page that comes back from the browser's history has missed its events.
    addEventListener("pageshow", ({ persisted }) => {
      if (persisted) this.#catchUp();
    });
    // A phone may discard a hidden tab without any further event.
    document.addEventListener("visibilitychange", () => this.save());
    addEventListener("pagehide", () => this.save());
  }

  get(id) {
    return this.#byId.get(id);
  }

  get newestFirst() {
    return [...this.#byId.values()].filter(titleOf).sort((a, b) => b.changed - a.changed);
  }

  /** Takes over the conversation that an early release kept in this tab. Returns it, if any. */
  adoptTabTurns() {
    const turns = savedTurns.read([]);
    if (!turns.length) return null;
    const chat = fromTabTurns(turns);
    this.touch(chat);
    if (this.#write(chat)) savedTurns.remove();
    return chat;
  }

  /** Notes a change, for the next `save`. */
  touch(chat) {
    if (this.#forgotten.has(chat)) return;
    chat.changed = Date.now();
    this.#byId.set(chat.id, chat);
    this.#unsaved.add(chat);
  }

  save() {
    for (const chat of [...this.#unsaved]) {
      this.#read(chat.id);
      if (this.#unsaved.has(chat) && this.#write(chat)) this.#unsaved.delete(chat);
    }
    notify("storage", this.#unsaved.size ? NO_ROOM : "");
    this.#handlers.listChanged();
  }

  delete(chat) {
    this.#deletedIds.add(chat.id);
    savedChat(chat.id).remove();
    this.#forget(chat);
    this.save();
  }

  #catchUp() {
    for (const id of new Set([...savedChatIds(), ...this.#storedIds])) this.#read(id);
    this.save();
  }

  /** Takes in what other tabs have done to a chat. */
  #read(id) {
    // Another tab may have written it before it heard of the deletion.
    if (this.#deletedIds.has(id)) return savedChat(id).remove();
    const ours = this.#byId.get(id);
    const record = savedChat(id).read(null);
    if (!record) {
      if (this.#storedIds.has(id)) this.#forget(ours);
      return;
    }
    const theirs = decode(record);
    if (!theirs) return;
    this.#storedIds.add(id);
    if (!ours) {
      this.#byId.set(id, theirs);
      return;
    }
    const hasNews = merge(ours, theirs, this.#handlers.isArriving);
    // Of two tabs that write at once, the one whose write was lost writes again.
    if (merge(theirs, ours)) this.#unsaved.add(ours);
    if (hasNews) this.#handlers.merged(ours);
  }

  /** Returns false if the chat could not be stored. */
  #write(chat) {
    const entry = savedChat(chat.id);
    const record = entry.read(null);
    const isUnreadable = record && !decode(record);
    if (isUnreadable) return false;
    if (!titleOf(chat)) {
      entry.remove();
      this.#storedIds.delete(chat.id);
      return true;
    }
    if (!entry.write(encode(chat))) {
      shrinkOutdatedChats();
      if (!entry.write(encode(chat))) return false;
    }
    this.#storedIds.add(chat.id);
    return true;
  }

  #forget(chat) {
    this.#forgotten.add(chat);
    this.#byId.delete(chat.id);
    this.#storedIds.delete(chat.id);
    this.#unsaved.delete(chat);
    this.#handlers.deleted(chat);
  }
}

/** Version 1 has a copy of a picture for each retry. A write replaces a record whole or not at all. */
function shrinkOutdatedChats() {
  for (const entry of savedChatIds().map(savedChat)) {
    const record = entry.read(null);
    const chat = isOutdated(record) && decode(record);
    if (chat) entry.write(encode(chat));
  }
}
