// The open chat's turns on the page.

import { shownVersions, versionsAfter } from "./chat.js";
import { byId } from "./dom.js";
import { TurnView } from "./turn.js";

const NEAR_END_PX = 60;

export class Transcript {
  #actions;
  #scroller = byId("scroller");
  #views = [];
  #frame = null;

  /** `actions` are a TurnView's. */
  constructor(actions) {
    this.#actions = actions;
  }

  /** Keeps the turns that have not changed, and with them what the reader has unfolded. */
  draw(chat) {
    const list = byId("turns");
    const views = shownVersions(chat).map((version) => {
      const turn = versionsAfter(chat, version.parent);
      return this.#views.find((view) => view.shows(version, turn)) ?? new TurnView(version, turn, this.#actions);
    });
    for (const view of this.#views) if (!views.includes(view)) view.node.remove();
    views.forEach(({ node }, index) => {
      if (list.children[index] !== node) list.insertBefore(node, list.children[index] ?? null);
    });
    this.#views = views;
    byId("welcome").hidden = views.length > 0;
  }

  /** Draws what has arrived of the replies, at most once a frame. */
  update() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
      for (const view of this.#views) if (view.isUnfinished) view.update();
      if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) this.scrollToEnd();
    });
  }

  focusArrows(version) {
    const { node } = this.#views.find((view) => view.version === version);
    node.querySelector(".versions button:enabled").focus();
  }

  scrollToEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }
}
