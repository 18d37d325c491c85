// The turns so far: what is shown, what is saved for a reload, and what the model is sent.

import { byId } from "./dom.js";
import { Generation, newReply } from "./generation.js";
import { savedTurns } from "./storage.js";
import { TurnView } from "./turn.js";

const NEAR_END_PX = 60;

export class Conversation {
  #api;
  #settings;
  #composer;
  #turns = savedTurns.read([]);
  #list = byId("turns");
  #scroller = byId("scroller");
  #generation = null;

  constructor(api, settings, composer) {
    this.#api = api;
    this.#settings = settings;
    this.#composer = composer;
    const view = this.#turns.map((turn) => this.#show(turn)).at(-1);
    if (this.#turns.at(-1)?.reply.state === "streaming") this.#follow(view, null);
    this.#changed();
    this.#scrollToEnd();
    // A phone may discard a hidden tab without any further event.
    document.addEventListener("visibilitychange", () => this.#save());
    addEventListener("pagehide", () => this.#save());
  }

  /** False if the message cannot go yet. */
  send(message) {
    if (this.#generation || !this.#settings.check()) return false;
    const body = this.#settings.request([...history(this.#turns), userMessage(message)]);
    const turn = { message, reply: newReply() };
    this.#turns.push(turn);
    this.#follow(this.#show(turn), body);
    this.#changed();
    this.#scrollToEnd();
    return true;
  }

  stop() {
    this.#generation?.stop();
  }

  clear() {
    this.stop();
    this.#turns = [];
    this.#list.replaceChildren();
    this.#changed();
  }

  #takeBackLast() {
    const { message } = this.#turns.pop();
    this.#list.lastChild.remove();
    this.#changed();
    return message;
  }

  #show(turn) {
    const view = new TurnView(turn, {
      edit: () => this.#composer.restore(this.#takeBackLast()),
      retry: () => this.#settings.check() && this.send(this.#takeBackLast()),
    });
    this.#list.append(view.node);
    return view;
  }

  #follow(view, body) {
    const { reply } = this.#turns.at(-1);
    let frame = null;
    const draw = () => {
      frame = null;
      const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
      view.update();
      if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) this.#scrollToEnd();
    };
    this.#generation = new Generation(this.#api, reply, () => {
      frame ??= requestAnimationFrame(draw);
      if (reply.state === "streaming") return;
      this.#generation = null;
      this.#changed();
      // Read out once and whole, not token by token.
      byId("announcer").textContent = reply.state === "stopped" ? "Stopped" : reply.text;
    });
    this.#generation.run(body);
  }

  #changed() {
    byId("welcome").hidden = this.#turns.length > 0;
    this.#composer.busy = this.#generation !== null;
    this.#save();
  }

  #save() {
    if (savedTurns.write(this.#turns)) return;
    this.#composer.warn("The browser cannot store this conversation, so a reload will lose it.");
  }

  #scrollToEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }
}

/** Unanswered turns stay out, or one refused message would get every later one refused. */
function history(turns) {
  return turns
    .filter(({ reply }) => reply.text)
    .flatMap(({ message, reply }) => [
      userMessage(message),
      { role: "assistant", content: reply.text },
    ]);
}

function userMessage({ text, images }) {
  if (!images.length) return { role: "user", content: text };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url, detail: "auto" } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}
