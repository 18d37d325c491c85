// One message and its reply on the page.

import { copyButton, el, patch, problem, setText } from "./dom.js";
import { headlineOf, remediesFor } from "./errors.js";
import { previewOf } from "./images.js";
import { markdown } from "./markdown.js";
import { TokenSplitter } from "./thoughts.js";
import { TokenView } from "./tokens.js";

export class TurnView {
  #turn;
  #reply;
  #actions;
  #splitter = new TokenSplitter();
  #thoughtTokens = new TokenView();
  #answerTokens = new TokenView();
  #asTokens = true;
  #asRaw = false;
  #reasoningText = el("div", { class: "prose" });
  #reasoning = el("details", { class: "reasoning" }, el("summary", {}, "Reasoning"), this.#reasoningText);
  #answer = el("div", { class: "prose answer" });
  #facts = el("span", { class: "facts" });
  #buttons = el("span");
  #footer = el("footer", {}, this.#facts, this.#buttons);

  /**
   * `turn` has all versions of the turn, of which `version` is shown.
   * `actions` has the handlers `edit`, `retry`, `choose` and `remedy`, which take a version.
   */
  constructor(version, turn, actions) {
    const { message, reply } = version;
    this.version = version;
    this.#turn = turn;
    this.#reply = reply;
    this.#actions = actions;
    if (turn.length > 1) this.#buttons.append(this.#versions());
    const images = message.images.map(previewOf);
    this.node = el(
      "article",
      { class: "turn" },
      el("h2", { class: "unseen" }, "You"),
      el("div", { class: "question" }, images, el("p", { dir: "auto" }, message.text)),
      el("h2", { class: "unseen" }, "Reply"),
      [this.#reasoning, this.#answer, this.#answerTokens.node, this.#footer],
    );
    this.update();
  }

  shows(version, turn) {
    return version === this.version && version.reply === this.#reply && turn.length === this.#turn.length;
  }

  get isUnfinished() {
    return this.node.dataset.state === "streaming";
  }

  update() {
    const reply = this.#reply;
    const { thoughts, answer } = this.#splitter.split(reply);
    this.#drawReasoning(this.#asTokens ? thoughts : []);
    this.#drawAnswer(this.#asTokens ? answer : []);
    setText(this.#facts, facts(reply).filter(Boolean).join(" · "));
    const changed = this.node.dataset.state !== reply.state;
    this.node.dataset.state = reply.state;
    if (changed && reply.state !== "streaming") this.#finish();
  }

  #drawReasoning(tokens) {
    const { reasoning } = this.#reply;
    this.#reasoning.hidden = !reasoning.trim();
    this.#reasoningText.hidden = tokens.length > 0;
    const { node } = this.#thoughtTokens;
    if (!tokens.length) node.remove();
    else if (!node.parentNode) this.#reasoning.append(node);
    this.#thoughtTokens.update(tokens);
    patch(this.#reasoningText, tokens.length ? [] : markdown(reasoning));
  }

  #drawAnswer(tokens) {
    const reply = this.#reply;
    const isAwaited = reply.state === "streaming" && !reply.text;
    const standIn = isAwaited ? this.#turn.find(({ id }) => id === this.version.standIn)?.reply : null;
    const { text } = standIn ?? reply;
    this.#answer.classList.toggle("stand-in", Boolean(standIn));
    this.#answer.hidden = tokens.length > 0;
    this.#answerTokens.node.hidden = tokens.length === 0;
    this.#answerTokens.update(tokens);
    if (tokens.length) return;
    patch(this.#answer, this.#asRaw ? [el("pre", { class: "raw" }, text)] : markdown(text));
  }

  #finish() {
    const { error, text, tokens } = this.#reply;
    if (error) this.#footer.before(problem(headlineOf(error), error.detail, this.#remedies()));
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
    if (tokens.length) {
      buttons.push(el("button", { class: "quiet", click: toggleTokens }, "Show text"));
    } else if (text) {
      buttons.push(el("button", { class: "quiet", "aria-pressed": false, click: toggleRaw }, "Raw"));
    }
    if (text) buttons.push(copyButton(text));
    buttons.push(el("button", { class: "quiet", click: () => this.#actions.edit(this.version) }, "Edit"));
    buttons.push(el("button", { class: "quiet", click: () => this.#actions.retry(this.version) }, "Retry"));
    this.#buttons.append(...buttons.filter(Boolean));
  }

  #versions() {
    const versions = this.#turn;
    const shown = versions.indexOf(this.version);
    const step = (label, sign, index) => {
      const click = () => this.#actions.choose(versions[index]);
      const disabled = versions[index] ? null : "";
      return el("button", { class: "quiet", "aria-label": label, disabled, click }, sign);
    };
    const earlier = step("Earlier version", "‹", shown - 1);
    const later = step("Later version", "›", shown + 1);
    return el("span", { class: "versions" }, earlier, `${shown + 1} of ${versions.length}`, later);
  }

  #remedies() {
    return remediesFor(this.#reply).map((remedy) => {
      const click = () => this.#actions.remedy(this.version, remedy);
      return el("button", { click }, remedy.label);
    });
  }
}

/** Returns the notes under a reply. Those that do not apply are falsy. */
function facts(reply) {
  const { state, model, reconnecting, text, reasoning, finish, usage, timings, dropped } = reply;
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
    reply.withoutPictures && "Earlier pictures left out",
    reply.withoutPages && "Some PDF pages left out",
    !text && "This message is left out of the conversation",
  ];
}
