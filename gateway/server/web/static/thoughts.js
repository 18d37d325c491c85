// Tells a reply's thoughts from its answer, token by token. The API lists their tokens as one.

const COMPARED_LENGTH = 40;

export class TokenSplitter {
  // One for the whole reply, because a character's bytes can span tokens.
  #decoder = new TextDecoder();
  #tokens = [];

  /** Returns the tokens of the `thoughts` and of the `answer`, each with its `text`. */
  split(reply) {
    for (const token of reply.tokens.slice(this.#tokens.length)) {
      const text = token.bytes ? this.#decoder.decode(Uint8Array.from(token.bytes), { stream: true }) : token.token;
      this.#tokens.push({ ...token, text });
    }
    const start = startOfAnswer(this.#tokens, reply.reasoning.trim(), reply.text.trim());
    return { thoughts: this.#tokens.slice(0, start), answer: this.#tokens.slice(start) };
  }
}

/** Returns the index of the first token after the reasoning at which the answer's text begins. */
function startOfAnswer(tokens, reasoning, answer) {
  if (!reasoning) return 0;
  if (!answer) return tokens.length;
  const whole = tokens.map(({ text }) => text).join("");
  const reasoningStart = whole.indexOf(reasoning);
  // Some servers list only the answer's tokens.
  const reasoningEnd = reasoningStart < 0 ? 0 : reasoningStart + reasoning.length;
  const opening = answer.slice(0, COMPARED_LENGTH);
  let offset = 0;
  for (const [index, { text }] of tokens.entries()) {
    const isBlank = text !== "" && text.trim() === "";
    if (offset >= reasoningEnd && !isBlank && whole.slice(offset).trimStart().startsWith(opening)) return index;
    offset += text.length;
  }
  return tokens.length;
}
