// One message and its reply on the page.

import { shownOf } from "./chats.js";
import { copyButton, el, patch, problem, setText } from "./dom.js";
import { markdown } from "./markdown.js";
import { TokenView } from "./tokens.js";

export class TurnView {
  #turn;
  #reply;
  #actions;
  #tokens;
  #asTokens = true;
  #asRaw = false;
  #reasoningText = el("div", { class: "prose" });
  #reasoning = el("details", { class: "reasoning" }, el("summary", {}, "Reasoning"), this.#reasoningText);
  #answer = el("div", { class: "prose answer" });
  #facts = el("span", { class: "facts" });
  #footer = el("footer", {}, this.#facts);

  /** `actions` has the handlers `edit`, `retry`, `choose`, `point` and `truncate`. */
  constructor(turn, actions) {
    const { message, reply } = shownOf(turn);
    this.#turn = turn;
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
    const isAwaited = reply.state === "streaming" && !reply.text;
    const standIn = isAwaited ? this.#turn.versions[this.#turn.standIn]?.reply : null;
    const { text } = standIn ?? reply;
    this.#answer.classList.toggle("stand-in", Boolean(standIn));
    this.#answer.hidden = this.#asTokens && reply.tokens.length > 0;
    this.#tokens.node.hidden = !this.#answer.hidden;
    if (this.#answer.hidden) this.#tokens.update();
    else if (this.#asRaw) patch(this.#answer, [el("pre", { class: "raw" }, text)]);
    else patch(this.#answer, markdown(text));
    this.#reasoning.hidden = !reply.reasoning.trim();
    patch(this.#reasoningText, markdown(reply.reasoning));
    setText(this.#facts, facts(reply).filter(Boolean).join(" · "));
    const changed = this.node.dataset.state !== reply.state;
    this.node.dataset.state = reply.state;
    if (changed && reply.state !== "streaming") this.#finish();
  }

  #finish() {
    const { error, text, tokens } = this.#reply;
    if (error) this.#footer.before(problem(error.title, error.detail, this.#remedies(error)));
    const toggleTokens = ({ target }) => {
      this.#asTokens = !this.#asTokens;
      target.textContent = this.#asTokens ? "Show text" : "Show tokens";
      this.update();
    };
    const toggleRaw = ({ target }) => {
      this.#asRaw = !this.#asRaw;
      target.setAttribute("aria-pressed", this.#asRaw);
      this.update();
    };
    const buttons = [];
    if (this.#turn.versions.length > 1) buttons.push(this.#versions());
    if (tokens.length) {
      buttons.push(el("button", { class: "quiet", click: toggleTokens }, "Show text"));
    } else if (text) {
      buttons.push(el("button", { class: "quiet", "aria-pressed": false, click: toggleRaw }, "Raw"));
    }
    if (text) buttons.push(copyButton(text));
    buttons.push(el("button", { class: "quiet last-only", click: this.#actions.edit }, "Edit"));
    buttons.push(el("button", { class: "quiet last-only", click: this.#actions.retry }, "Retry"));
    this.#footer.append(el("span", {}, buttons));
  }

  #versions() {
    const { versions, shown } = this.#turn;
    const step = (label, sign, index) => {
      const click = () => this.#actions.choose(index);
      const disabled = versions[index] ? null : "";
      return el("button", { class: "quiet", "aria-label": label, disabled, click }, sign);
    };
    const earlier = step("Earlier version", "‹", shown - 1);
    const later = step("Later version", "›", shown + 1);
    return el("span", { class: "versions" }, earlier, `${shown + 1} of ${versions.length}`, later);
  }

  #remedies({ status, code, param }) {
    const { point, truncate } = this.#actions;
    const buttons = [];
    const offer = (label, click) => buttons.push(el("button", { class: "last-only", click }, label));
    if (status === 401) offer("Enter a key", () => point("key"));
    if (param === "max_tokens") offer("Change max tokens", () => point("max_tokens"));
    if (code === "context_length_exceeded") offer("Drop old turns and retry", truncate);
    if (code === "text_only" || code === "model_not_found") offer("Choose a model", () => point("model"));
    return buttons;
  }
}

/** Returns the notes under a reply. Those that do not apply are falsy. */
function facts({ state, model, reconnecting, text, reasoning, finish, usage, timings, dropped, withoutPictures }) {
  if (state === "streaming") {
    if (reconnecting) return ["Reconnecting"];
    if (text) return ["Writing"];
    return [reasoning ? "Reasoning" : "Reading"];
  }
  return [
    model,
    state === "stopped" && "Stopped",
    finish === "length" && "Length limit reached",
    usage && `${usage.completion_tokens} tokens`,
    timings?.tokens_per_second && `${timings.tokens_per_second.toFixed(1)} tok/s`,
    timings?.first_token_seconds && `first in ${timings.first_token_seconds.toFixed(2)} s`,
    dropped && `${dropped} old messages left out`,
    withoutPictures && "Earlier pictures left out: this model reads only text",
    !text && "This message is left out of the conversation",
  ];
}
