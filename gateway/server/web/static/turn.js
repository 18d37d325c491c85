// One message and its reply on the page.

import { copyButton, el, patch, problem, setText } from "./dom.js";
import { markdown } from "./markdown.js";
import { TokenView } from "./tokens.js";

export class TurnView {
  #reply;
  #actions;
  #tokens;
  #asTokens = true;
  #thoughts = el("div", { class: "prose" });
  #reasoning = el("details", { class: "reasoning" }, el("summary", {}, "Reasoning"), this.#thoughts);
  #answer = el("div", { class: "prose answer" });
  #facts = el("span", { class: "facts" });
  #footer = el("footer", {}, this.#facts);

  /** `actions` has the handlers `edit` and `retry`. */
  constructor({ message, reply }, actions) {
    this.#reply = reply;
    this.#actions = actions;
    this.#tokens = new TokenView(reply.tokens);
    const images = message.images.map(({ name, url }) => el("img", { src: url, alt: name }));
    this.node = el(
      "article",
      { class: "turn" },
      el("h2", { class: "unseen" }, "You"),
      el("div", { class: "question" }, images, el("p", { dir: "auto" }, message.text)),
      el("h2", { class: "unseen" }, "Reply"),
      [this.#reasoning, this.#answer, this.#tokens.node, this.#footer],
    );
    this.update();
  }

  update() {
    const reply = this.#reply;
    this.#answer.hidden = this.#asTokens && reply.tokens.length > 0;
    this.#tokens.node.hidden = !this.#answer.hidden;
    if (this.#answer.hidden) this.#tokens.update();
    else patch(this.#answer, markdown(reply.text));
    this.#reasoning.hidden = !reply.reasoning.trim();
    patch(this.#thoughts, markdown(reply.reasoning));
    setText(this.#facts, facts(reply).filter(Boolean).join(" · "));
    const changed = this.node.dataset.state !== reply.state;
    this.node.dataset.state = reply.state;
    if (changed && reply.state !== "streaming") this.#finish();
  }

  #finish() {
    const { error, text, tokens } = this.#reply;
    if (error) this.#footer.before(problem(error.title, error.detail));
    const toggle = ({ target }) => {
      this.#asTokens = !this.#asTokens;
      target.textContent = this.#asTokens ? "Show text" : "Show tokens";
      this.update();
    };
    const buttons = [
      tokens.length && el("button", { class: "quiet", click: toggle }, "Show text"),
      text && copyButton(text),
      el("button", { class: "quiet last-only", click: this.#actions.edit }, "Edit"),
      el("button", { class: "quiet last-only", click: this.#actions.retry }, "Retry"),
    ];
    this.#footer.append(el("span", {}, buttons));
  }
}

function facts({ state, reconnecting, text, reasoning, finish, usage, timings, dropped }) {
  if (state === "streaming") {
    if (reconnecting) return ["Reconnecting"];
    return [text ? "Writing" : reasoning ? "Reasoning" : "Reading"];
  }
  if (state === "failed") return [!text && "This message is left out of the conversation"];
  return [
    state === "stopped" && "Stopped",
    finish === "length" && "Length limit reached",
    usage && `${usage.completion_tokens} tokens`,
    timings?.tokens_per_second && `${timings.tokens_per_second.toFixed(1)} tok/s`,
    timings?.first_token_seconds && `first in ${timings.first_token_seconds.toFixed(2)} s`,
    dropped && `${dropped} old messages left out`,
  ];
}
