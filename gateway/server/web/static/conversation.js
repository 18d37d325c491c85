// The open chat, and how a message becomes a reply.

import { assign, choose, newChat, shownVersions, START, versionById, versionsAfter, versionsBefore } from "./chat.js";
import { drawChatList } from "./chat-list.js";
import { Chats } from "./chats.js";
import { byId } from "./dom.js";
import { headlineOf, remediesFor } from "./errors.js";
import { newReply, randomId } from "./generation.js";
import { hasPictures, messagesFor } from "./history.js";
import { notify } from "./notices.js";
import { Replies } from "./replies.js";
import { defaultSettings } from "./settings.js";
import { busyChatIds, openChat } from "./storage.js";
import { Transcript } from "./transcript.js";

const SAVE_TYPING_MS = 300;

export class Conversation {
  #settings;
  #composer;
  #monitor;
  #onOpen;
  #chats;
  #replies;
  #transcript;
  #chat;
  #isSending = false;
  #saveTimer;

  constructor(api, settings, composer, monitor, onOpen) {
    this.#settings = settings;
    this.#composer = composer;
    this.#monitor = monitor;
    this.#onOpen = onOpen;
    this.#replies = new Replies(api, (chat, version) => this.#replyChanged(chat, version));
    this.#transcript = new Transcript({
      retry: (version) => this.#retry(version),
      edit: ({ id, message }) => composer.edit({ id, ...message }),
      choose: (version) => this.#choose(version),
      remedy: (version, remedy) => this.#applyRemedy(version, remedy),
    });
    this.#chats = new Chats({
      merged: (chat) => {
        this.#replies.dropReplaced(chat);
        if (chat === this.#chat) this.#draw();
      },
      deleted: (chat) => this.#chatDeleted(chat),
      listChanged: () => this.#drawList(),
      isArriving: (reply) => this.#replies.isArriving(reply),
    });
    this.#restore();
  }

  /** Returns whether the message was sent. With an id it is a new version of that one's turn. */
  send(message, editedId) {
    const chat = this.#chat;
    return this.#whenReady(() => {
      const edited = versionById(chat, editedId);
      if (!edited && this.#isBusy) return false;
      const parent = edited?.parent ?? shownVersions(chat).at(-1)?.id ?? START;
      this.#ask(this.#addVersion(parent, message, edited));
      return true;
    });
  }

  stop() {
    for (const { reply } of shownVersions(this.#chat)) this.#replies.stop(reply);
  }

  startAnother() {
    this.#open(newChat(defaultSettings()));
    this.#onOpen();
  }

  composerChanged({ draft, edit }) {
    assign(this.#chat, "composer", "draft", draft);
    assign(this.#chat, "composer", "edit", edit);
    this.#saveSoon();
  }

  settingChanged(name, value) {
    assign(this.#chat, "settings", name, value);
    this.#saveSoon();
  }

  get #isBusy() {
    return shownVersions(this.#chat).some(({ reply }) => reply.state === "streaming");
  }

  #restore() {
    const busyChats = busyChatIds.read([]).map((id) => this.#chats.get(id));
    const earlier = this.#chats.adoptTabTurns();
    this.#open(this.#chats.get(openChat.read("")) ?? earlier ?? newChat(defaultSettings()));
    for (const chat of busyChats.filter(Boolean)) this.#replies.resume(chat);
  }

  #open(chat) {
    this.#chat = chat;
    openChat.write(chat.id);
    notify("reply", "");
    notify("attachment", "");
    this.#draw();
    this.#transcript.scrollToEnd();
    this.#chats.save();
  }

  #chatDeleted(chat) {
    if (chat === this.#chat) this.#open(newChat(defaultSettings()));
    for (const { reply } of chat.versions) this.#replies.stop(reply);
  }

  /** Calls `send` and returns its result, or returns false if nothing can be sent now. */
  async #whenReady(send) {
    const chat = this.#chat;
    if (this.#isSending || !this.#settings.check()) return false;
    this.#isSending = true;
    const isReady = await this.#monitor.isServerReady();
    this.#isSending = false;
    // Another chat may have been opened during that wait.
    if (!isReady || chat !== this.#chat) return false;
    return send();
  }

  #retry(version) {
    this.#whenReady(() => {
      const { parent, message, reply } = version;
      if (reply.state === "streaming") return;
      const isWorthKeeping = reply.text || reply.reasoning || versionsAfter(this.#chat, version.id).length;
      if (isWorthKeeping) {
        this.#ask(this.#addVersion(parent, message, version));
      } else {
        version.reply = { ...newReply(), attempt: (reply.attempt ?? 0) + 1 };
        this.#ask(version);
      }
    });
  }

  #applyRemedy(version, { point, turnOn }) {
    if (point) return this.#settings.point(point);
    this.#settings.turnOn(turnOn);
    this.#retry(version);
  }

  #addVersion(parent, message, replaced) {
    // The earlier answer stays in view until the new one starts.
    const standIn = replaced?.reply.text ? replaced.id : undefined;
    const version = { id: randomId(), parent, standIn, message, reply: newReply() };
    this.#chat.versions.push(version);
    return version;
  }

  #ask(version) {
    const chat = this.#chat;
    const earlier = versionsBefore(chat, version);
    const leavesPicturesOut = Boolean(chat.settings.withoutPictures);
    const body = this.#settings.request(messagesFor(earlier, version.message, leavesPicturesOut));
    version.reply.model = body.model;
    if (hasPictures(earlier)) {
      version.reply.withoutPictures = leavesPicturesOut;
      version.reply.hasEarlierPictures = !leavesPicturesOut;
    }
    // The chat keeps this model, also if it was only the first in the list.
    assign(chat, "settings", "model", body.model);
    this.#replies.receive(chat, version, body);
    this.#show(version);
    this.#transcript.scrollToEnd();
  }

  #choose(version) {
    this.#show(version);
    this.#transcript.focusArrows(version);
  }

  #show(version) {
    notify("reply", "");
    choose(this.#chat, version);
    this.#draw();
    this.#chats.touch(this.#chat);
    this.#chats.save();
  }

  #replyChanged(chat, version) {
    this.#chats.touch(chat);
    if (chat === this.#chat) this.#transcript.update();
    if (version.reply.state === "streaming") return;
    if (chat === this.#chat && shownVersions(chat).includes(version)) this.#conclude(version);
    this.#chats.save();
  }

  #conclude({ reply, standIn }) {
    // Read out once and whole, not token by token.
    byId("announcer").textContent = reply.state === "stopped" ? "Stopped" : reply.text;
    // A failure with a remedy stays in view, since its buttons are the way on.
    if (standIn && !reply.text && !remediesFor(reply).length) {
      choose(this.#chat, versionById(this.#chat, standIn));
      const cause = reply.error ? `${headlineOf(reply.error)}. ${reply.error.detail}` : "";
      notify("reply", `No new answer came, so the earlier one stays. ${cause}`);
    }
    this.#draw();
  }

  #draw() {
    const chat = this.#chat;
    this.#replies.resume(chat);
    this.#transcript.draw(chat);
    this.#settings.show(chat);
    this.#composer.show(chat.composer);
    this.#composer.busy = this.#isBusy;
  }

  #drawList() {
    drawChatList(this.#chats.newestFirst, this.#chat, {
      open: (id) => {
        if (id !== this.#chat.id) this.#open(this.#chats.get(id));
        this.#onOpen();
      },
      remove: (id) => {
        // Another tab may have been quicker.
        if (this.#chats.get(id)) this.#chats.delete(this.#chats.get(id));
      },
    });
  }

  #saveSoon() {
    this.#chats.touch(this.#chat);
    clearTimeout(this.#saveTimer);
    this.#saveTimer = setTimeout(() => this.#chats.save(), SAVE_TYPING_MS);
  }
}
