// The open chat: what is shown, and how a message becomes a reply.

import { Chats, newChat, shownOf } from "./chats.js";
import { byId } from "./dom.js";
import { Generation, newReply } from "./generation.js";
import { messagesFor } from "./history.js";
import { TurnView } from "./turn.js";

const NEAR_END_PX = 60;
const SAVE_DRAFT_MS = 300;

export class Conversation {
  #api;
  #settings;
  #composer;
  #monitor;
  #chats;
  #chat;
  #list = byId("turns");
  #scroller = byId("scroller");
  #generation = null;
  #draftTimer;

  constructor(api, settings, composer, monitor, onOpen) {
    this.#api = api;
    this.#settings = settings;
    this.#composer = composer;
    this.#monitor = monitor;
    this.#chats = new Chats({
      open: (chat) => {
        this.#open(chat);
        onOpen();
      },
      leave: () => {
        this.stop();
        return this.#save();
      },
      isBusy: () => this.#generation !== null,
    });
    this.#chats.restore();
    // A phone may discard a hidden tab without any further event.
    document.addEventListener("visibilitychange", () => this.#save());
    addEventListener("pagehide", () => this.#save());
  }

  /** Returns whether the message was sent. With `replaces` it is a new version of the last turn. */
  async send(message, replaces = false) {
    const chat = this.#chat;
    if (this.#generation || !this.#settings.check()) return false;
    if (!(await this.#isServerReady())) return false;
    // Either may have changed during that wait.
    if (this.#generation || chat !== this.#chat) return false;

    if (!(replaces && chat.turns.length)) chat.turns.push({ versions: [] });
    const turn = chat.turns.at(-1);
    const before = shownOf(turn);
    const retriesEmptyReply = before?.message === message && !before.reply.text && !before.reply.reasoning;
    if (retriesEmptyReply) turn.versions.splice(turn.shown, 1);
    // The earlier answer stays in view until the new one starts.
    turn.standIn = before?.reply.text ? turn.shown : undefined;
    turn.versions.push({ message, reply: newReply() });
    turn.shown = turn.versions.length - 1;
    this.#ask(turn);
    return true;
  }

  stop() {
    this.#generation?.stop();
  }

  startAnother() {
    this.#chats.switchTo(newChat());
  }

  draftChanged() {
    clearTimeout(this.#draftTimer);
    this.#draftTimer = setTimeout(() => this.#save(), SAVE_DRAFT_MS);
  }

  async #isServerReady() {
    try {
      await this.#monitor.listModels();
      return true;
    } catch (error) {
      const needsKey = error.status === 401;
      if (needsKey) this.#settings.point("key");
      this.#composer.warn(needsKey ? this.#api.keyAdvice : "The server does not answer.");
      return false;
    }
  }

  #open(chat) {
    this.#chat = chat;
    this.#composer.draft = chat.draft;
    this.#composer.warn("");
    this.#list.replaceChildren();
    const views = chat.turns.map((turn) => this.#show(turn));
    const last = chat.turns.at(-1);
    if (last && shownOf(last).reply.state === "streaming") this.#follow(last, views.at(-1), null);
    this.#changed();
    this.#scrollToEnd();
  }

  #ask(turn) {
    const { message, reply } = shownOf(turn);
    const messages = messagesFor(this.#chat.turns.slice(0, -1), message);
    const body = this.#settings.request(messages);
    reply.model = body.model;
    this.#follow(turn, this.#show(turn), body);
    this.#changed();
    this.#scrollToEnd();
  }

  /** Draws a turn, in the place of any earlier drawing of it. */
  #show(turn) {
    const retry = () => this.send(shownOf(turn).message, true);
    const view = new TurnView(turn, {
      retry,
      edit: () => this.#composer.edit(shownOf(turn).message),
      point: (name) => this.#settings.point(name),
      truncate: () => {
        this.#settings.turnOn("truncate");
        retry();
      },
      choose: (index) => {
        turn.shown = index;
        this.#show(turn).node.querySelector(".versions button:enabled").focus();
        this.#save();
      },
    });
    const drawn = this.#list.children[this.#chat.turns.indexOf(turn)];
    if (drawn) drawn.replaceWith(view.node);
    else this.#list.append(view.node);
    return view;
  }

  /** Streams a reply into its view. Without a body, it resumes the turn's stream. */
  #follow(turn, view, body) {
    const { reply } = shownOf(turn);
    let frame = null;
    const draw = () => {
      frame = null;
      const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
      view.update();
      if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) this.#scrollToEnd();
    };
    this.#generation = new Generation(this.#api, reply, () => {
      frame ??= requestAnimationFrame(draw);
      if (reply.state !== "streaming") this.#conclude(turn);
    });
    this.#generation.run(body);
  }

  #conclude(turn) {
    const { reply } = shownOf(turn);
    this.#generation = null;
    // Read out once and whole, not token by token.
    byId("announcer").textContent = reply.state === "stopped" ? "Stopped" : reply.text;
    if (!reply.text && turn.standIn !== undefined) {
      turn.shown = turn.standIn;
      this.#show(turn);
      this.#composer.warn(`No new answer came, so the earlier one stays. ${reply.error?.detail ?? ""}`);
    }
    this.#changed();
  }

  #changed() {
    byId("welcome").hidden = this.#chat.turns.length > 0;
    this.#composer.busy = this.#generation !== null;
    this.#save();
  }

  #save() {
    this.#chat.draft = this.#composer.draft;
    const isSaved = this.#chats.save();
    if (!isSaved) this.#composer.warn("The browser cannot store this chat. Deleting others may make room.");
    return isSaved;
  }

  #scrollToEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }
}
