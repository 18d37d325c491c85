// Tokens, shaded by how unlikely each was.

import { byId, el } from "./dom.js";

const STEPS = { ArrowLeft: -1, ArrowRight: 1 };
const MARGIN = 8;

// The view whose token has its alternatives shown.
let openView = null;

/** Returns whether any alternatives were in sight. */
export function closeAlternatives() {
  const wereShown = byId("alternatives").offsetHeight > 0;
  openView?.close();
  return wereShown;
}

export class TokenView {
  #tokens = [];
  #tip = byId("alternatives");
  #chosen = null;
  #text;

  constructor() {
    this.#text = el("div", {
      class: "tokens",
      dir: "auto",
      role: "group",
      tabindex: 0,
      "aria-label": "Tokens; the arrow keys show each one's probability",
      "aria-describedby": "alternatives",
      pointerover: ({ target }) => this.#choose([...this.#text.children].indexOf(target)),
      pointerleave: ({ pointerType }) => {
        if (pointerType === "mouse") this.close();
      },
      blur: () => this.close(),
      keydown: (event) => this.#step(event),
    });
    const legend = el("p", { class: "legend" }, "likely", el("i"), "unlikely");
    this.node = el("div", {}, this.#text, legend);
  }

  /** Takes tokens that each have their `text`, and draws those that are new. */
  update(tokens) {
    const hasOnlyGrown = tokens[0] === this.#tokens[0] && tokens.length >= this.#tokens.length;
    if (!hasOnlyGrown) {
      this.close();
      this.#text.replaceChildren();
    }
    this.#tokens = tokens;
    for (const { text, logprob } of tokens.slice(this.#text.childElementCount)) {
      const span = el("span", {}, text);
      span.style.setProperty("--doubt", (1 - Math.exp(logprob)).toFixed(3));
      this.#text.append(span);
    }
  }

  close() {
    if (openView !== this) return;
    openView = null;
    this.#text.querySelector(".chosen").classList.remove("chosen");
    this.#chosen = null;
    this.#tip.hidden = true;
  }

  #step(event) {
    if (!STEPS[event.key]) return;
    event.preventDefault();
    const next = (this.#chosen ?? -1) + STEPS[event.key];
    this.#choose(Math.max(0, Math.min(next, this.#text.childElementCount - 1)));
    byId("announcer").textContent = this.#tip.innerText;
  }

  /** Shows the alternatives of the token at an index. -1 hides them. */
  #choose(index) {
    openView?.close();
    if (index < 0) return;
    openView = this;
    this.#chosen = index;
    this.#tip.hidden = false;
    const spans = this.#text.children;
    spans[index].classList.add("chosen");
    const { token, logprob, top } = this.#tokens[index];
    const shown = top.some(([name]) => name === token) ? top : [...top, [token, logprob]];
    this.#tip.replaceChildren(...shown.map(([name, score]) => row(name, score, name === token)));
    place(this.#tip, spans[index].getBoundingClientRect());
  }
}

function row(name, logprob, chosen) {
  const share = `${(100 * Math.exp(logprob)).toFixed(1)}%`;
  const label = el("code", {}, JSON.stringify(name));
  const node = el("div", { class: chosen ? "chosen" : null }, label, el("span", {}, share));
  node.style.setProperty("--share", share);
  return node;
}

function place(tip, anchor) {
  const fitsBelow = anchor.bottom + tip.offsetHeight + 2 * MARGIN < innerHeight;
  const top = fitsBelow ? anchor.bottom + MARGIN : anchor.top - tip.offsetHeight - MARGIN;
  tip.style.top = `${top}px`;
  tip.style.left = `${Math.min(anchor.left, innerWidth - tip.offsetWidth - MARGIN)}px`;
}
